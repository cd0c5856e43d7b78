# @package _global_
# Text embeddings: data=pairs data.path=pairs.csv data.text=question data.target=answer. See docs/embeddings.md.
defaults:
  - _table
  - _self_
  - override /tokenizer: backoff
  - override /model: bag
  - override /padding: longest  # a batch's rows are each other's negatives, so they should not be sorted by length

data:
  _target_: runner.data.parsers.pairs.Pairs
  name: pairs
  task: embedding
  drop_blank: true
  how_to_get: Give your file, as in data.path=pairs.csv.
  negative: null  # Columns of texts that do not match the query. They are used in training only.
  suggested:
    max_length: 256
    batch_size: 64
    max_epochs: 10
    pretrained_epochs: 2
    lr: 8e-3
    dropout: 0.1
