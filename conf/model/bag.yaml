# Pooled embeddings with no backbone: a quick baseline, and hard to beat on small tables.
_target_: runner.models.options.bag
embedding: 64
dropout: 0.4
pooling: null  # By default it is `scaled_sum`, the sum divided by the square root of the length.
head_hidden: null
vectors: null
freeze_vectors: false
