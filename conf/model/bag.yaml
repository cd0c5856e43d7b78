# Pooled embeddings with no backbone: a quick baseline, and hard to beat on small tables.
_target_: runner.models.options.bag
embedding: 64
dropout: 0.4
pooling: null  # null: scaled_sum
head_hidden: null
vectors: null
freeze_vectors: false
