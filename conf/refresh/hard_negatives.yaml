# For data=pairs: before each epoch, the model picks negatives that it finds hard. See docs/embeddings.md.
defaults:
  - never
  - _self_

every_n_epochs: 1
transforms:
  # Each row gets `count` negatives, drawn from the `among` wrong matches that are nearest to its query.
  - {_target_: runner.tasks.embedding.mining.hard_negatives, count: 1, among: 10}
