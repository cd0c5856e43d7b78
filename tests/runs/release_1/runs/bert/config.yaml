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
  _target_: runner.data.encoders.subwords.Pretrained
  name: /tmp/example_1/bert
  revision: null
padding:
  max_length: 16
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
  _target_: runner.models.options.pretrained
  name: /tmp/example_1/bert
  revision: null
  dropout: null
  pooling: null
  head_hidden: null
  adapter: null
  freeze_front: false
  mask_time_prob: null
optim:
  optimizer: torch.optim.AdamW
  lr: 0.0001
  weight_decay: 0.01
  arguments: {}
  warmup: 0.1
  decay: linear
trainer:
  max_epochs: 2
  max_steps: null
  max_time: 00:00:00:20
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
  path: /tmp/example_1/plain.csv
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
  model: pretrained
  optim: adamw
  padding: bucketed
  refresh: never
  tokenizer: pretrained
  trainer: cpu
