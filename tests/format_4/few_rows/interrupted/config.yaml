format: 4
seed: 0
name: null
init_from: null
init_weights: earlier
fork_from: null
cache_dir: /tmp/example/cache
loss:
  label_smoothing: auto
  focal_gamma: 0.0
calibrate:
  temperature: false
  thresholds: false
  precision: null
monitor:
  metric: null
  mode: null
  patience: null
  min_rows: auto
checkpoint:
  every_n_steps: null
  every_n_minutes: 10
  keep: 2
baseline:
  linear: false
  frozen: auto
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
  _target_: runner.data.tokenizers.subwords.Pretrained
  name: /tmp/example/sentence_encoder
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
  source_weights: null
  stages: []
  workers: 0
model:
  _target_: runner.models.options.pretrained
  name: /tmp/example/sentence_encoder
  revision: null
  dropout: null
  layerdrop: false
  head: auto
  class_means: auto
  adversarial: auto
  boost_top_layers: auto
  pooling: null
  head_hidden: null
  freeze: null
  lora:
    rank: null
    alpha: null
    dropout: 0.0
    targets: null
  gradient_checkpointing: false
  dtype: float32
  adapter: null
  freeze_front: false
  mask_time_prob: null
  language: null
  task: null
optim:
  optimizer: torch.optim.AdamW
  lr: 0.003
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
  max_epochs: 3
  auto_steps: 70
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
  _target_: runner.data.parsers.table.Table
  name: table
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
  target: shop
  categorical: null
  numeric: null
  extra: null
  id: null
  group: null
  row_weight: null
  drop_blank: false
  exact_spelling: false
  task: null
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
