# @package _global_
# Labelled tables, mixed by weight. See docs/streams.md.
#   data=mix data.text=review data.target=label +data.sources.a.path=a.csv +data.sources.b.path=b.csv
defaults:
  - _self_
  - override /tokenizer: backoff

data:
  _target_: runner.data.parsers.table.TableMix
  name: mix
  # Each source takes `path`, `weight`, `on_end`, `rename_labels` and a table's keys for columns and reading.
  sources: {}
  text: null  # The column keys and the two sizes serve every source that does not set its own.
  pair: null
  target: null
  categorical: null
  numeric: null
  row_weight: null
  label_separator: null
  val_size: null
  test_size: null
  task: null
  labels: null
  positive: null
  class_weights: null
  target_scale: linear
  mix_by: rows
  on_end: restart
  epoch_rows: null
  split_seed: 0
  limit: null
  split_column: auto
  exclude: null
  copies: alike
  hold_out_seen: false
  drop_copies: false
  exact_spelling: false
  window_scale: null
  origin: null
  suggested:
    max_length: 256
    batch_size: 32
    lr: 1e-3
    max_epochs: 5
    label_smoothing: auto
    dropout: 0.2
    augment: ${presets.text_augment}
