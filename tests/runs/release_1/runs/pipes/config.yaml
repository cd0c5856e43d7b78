seed: 0
name: null
cache_dir: /tmp/example_1/cache
monitor:
  metric: null
  mode: null
  patience: null
checkpoint:
  every_n_steps: 3
  every_n_minutes: 10
samples:
  count: 4
  max_length: 64
  temperature: 1.0
tokenizer:
  _target_: runner.data.encoders.vocabulary.Words
  vocab_size: 30000
  min_count: 2
  lowercase: true
  fit_fraction: 1.0
padding:
  max_length: 200
  batch_size: 8
  batch_tokens: null
  side: right
  truncate: head
  mask: true
  min_width: 1
  multiple_of: 1
  eval: null
  _target_: runner.data.padding.Bucketed
  buckets: null
  pad_to: bucket
refresh:
  every_n_epochs: 0
  splits:
  - train
  transforms: []
  batch_transforms: []
  stages: []
  workers: 0
model:
  _target_: runner.models.options.recurrent
  cell: gru
  embedding: 4
  hidden: 4
  layers: 1
  dropout: 0.5
  bidirectional: null
  pooling: null
  head_hidden: null
  vectors: null
  freeze_vectors: false
  subsample: null
optim:
  optimizer: torch.optim.AdamW
  lr: 0.005
  weight_decay: 0.01
  arguments: {}
  warmup: 0.1
  decay: linear
trainer:
  max_epochs: 2
  max_steps: null
  max_time: null
  accelerator: cpu
  devices: 1
  num_nodes: 1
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
  profiler: null
  compile: false
logger:
  _target_: runner.training.loggers.Logger
data:
  _target_: runner.data.sources.table.Table
  name: table
  path: /tmp/example_1/pipes.csv
  origin: path
  fallback: error
  subset: null
  split: null
  revision: null
  text: t
  target: y
  categorical: null
  numeric: null
  extra: null
  id: null
  group: null
  task: null
  labels: null
  drop_labels: []
  class_weights: null
  target_scale: linear
  val_size: null
  test_size: null
  split_seed: 0
  folds: null
  fold: null
  limit: null
  epoch_rows: null
  window_rows: 100000
  header: null
  separator: null
  encoding: null
  quoting: null
  decimal: null
  sheet: null
  skip_lines: null
  how_to_get: Give your file, as in data.path=reviews.csv.
choice:
  data: table
  logger: none
  model: gru
  optim: adamw
  padding: bucketed
  refresh: never
  tokenizer: word
  trainer: cpu
