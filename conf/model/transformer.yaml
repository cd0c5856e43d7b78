_target_: runner.models.options.transformer
embedding: null  # null: as wide as hidden
hidden: 128
layers: 2
heads: 4
dropout: 0.1
pooling: null
head_hidden: null
vectors: null
freeze_vectors: false
subsample: ${suggested:subsample,null}  # speech: frames of 10 ms to a step; null: 2
suggested:
  lr: 2e-3
