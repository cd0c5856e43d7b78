_target_: runner.models.options.transformer
embedding: null  # By default it is as wide as `hidden`.
hidden: 128
layers: 2
heads: 4  # The number of attention heads.
dropout: 0.1
pooling: null
head_hidden: null
vectors: null
freeze_vectors: false
subsample: ${suggested:subsample,null}
suggested:
  lr: 2e-3
