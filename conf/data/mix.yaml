# @package _global_
# Labelled tables, mixed by weight. See docs/streams.md.
#   data=mix data.text=review data.target=label +data.sources.a.path=a.csv +data.sources.b.path=b.csv
defaults:
  - _self_
  - override /tokenizer: backoff

data:
  _target_: runner.data.streams.tables.TableMix
  name: mix
  sources: {}         # each takes path, weight, on_end, rename_labels, and a table's keys for columns and reading
  text: null          # these seven and the two sizes serve every source that does not set its own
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
  mix_by: rows        # what the weights count: rows or tokens
  on_end: restart     # when a source runs out: restart it, stop training, or drop it and go on
  epoch_rows: null    # null: as many as the sources hold
  split_seed: 0
  limit: null
  origin: null
  suggested:
    max_length: 256
    batch_size: 32
    lr: 1e-3
    max_epochs: 5
    label_smoothing: auto
    dropout: 0.2
    augment: ${presets.text_augment}
