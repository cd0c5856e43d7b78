format: 3
seed: 0
name: null
init_from: null
init_weights: earlier
fork_from: null
cache_dir: /tmp/example/cache
loss:
  label_smoothing: 0.0
  focal_gamma: 0.0
calibrate:
  temperature: false
  thresholds: false
  precision: null
monitor:
  metric: null
  mode: null
  patience: null
checkpoint:
  every_n_steps: null
  every_n_minutes: 10
  keep: auto
baseline:
  linear: auto
samples:
  count: 4
  max_length: 64
  temperature: 1.0
generate:
  beams: 1
  max_length: 256
  rows: auto
  metrics: {}
tokenizer:
  _target_: runner.data.tokenizers.vocabulary.Words
  vocab_size: 30000
  min_count: 2
  lowercase: auto
  compose_accents: true
  fit_fraction: 1.0
padding:
  max_length: 256
  batch_size: 8
  batch_tokens: null
  side: right
  truncate: head
  mask: true
  min_width: 1
  multiple_of: 1
  eval: null
  _target_: runner.data.padding.Longest
refresh:
  every_n_epochs: 0
  splits:
  - train
  transforms: []
  batch_transforms: []
  source_weights: null
  stages: []
  workers: 0
model:
  _target_: runner.models.options.bag
  embedding: 4
  dropout: 0.4
  pooling: null
  head_hidden: null
  vectors: null
  freeze_vectors: false
optim:
  optimizer: torch.optim.AdamW
  lr: 0.008
  weight_decay: 0.01
  arguments: {}
  groups: {}
  boost_new_layers: true
  warmup: 0.1
  warmup_steps: null
  decay: linear
  follow_max_time: true
  schedule: null
trainer:
  max_epochs: 2
  auto_steps: null
  max_steps: null
  max_tokens: null
  max_time: null
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: auto
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  gradient_clip_algorithm: norm
  check_val_every_n_epoch: 1
  val_check_interval: null
  log_every_n_steps: 50
  deterministic: false
  detect_anomaly: false
  enable_progress_bar: true
  fast_dev_run: false
  overfit_batches: 0
  profiler: null
  shortcuts: true
  compile: false
logger:
  _target_: runner.training.loggers.Logger
data:
  _target_: runner.data.parsers.pairs.Pairs
  name: pairs
  path: /tmp/example/reviews.csv
  val_path: null
  test_path: null
  files: null
  origin: path
  fallback: error
  subset: null
  split: null
  revision: null
  text: review
  pair: null
  target: title
  categorical: null
  numeric: null
  extra: null
  id: null
  group: null
  row_weight: null
  drop_blank: true
  exact_spelling: false
  task: embedding
  labels: null
  label_separator: null
  positive: null
  drop_labels: []
  class_weights: null
  target_scale: linear
  val_size: null
  test_size: null
  split_seed: 0
  split_column: auto
  order_by: null
  folds: null
  fold: null
  limit: null
  exclude: null
  copies: alike
  hold_out_seen: false
  drop_copies: false
  epoch_rows: null
  window_rows: 100000
  header: null
  separator: null
  encoding: null
  quoting: null
  decimal: null
  sheet: null
  skip_lines: null
  class_names: null
  how_to_get: Give your file, as in data.path=pairs.csv.
  negative: null
choice:
  data: pairs
  logger: none
  model: bag
  optim: adamw
  padding: longest
  refresh: never
  tokenizer: word
  trainer: cpu
