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
  count: 0
  max_length: 64
  temperature: 1.0
tokenizer:
  _target_: runner.data.encoders.vocabulary.Words
  vocab_size: 30000
  min_count: 2
  lowercase: false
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
  dropout: 0.1
  bidirectional: null
  pooling: null
  head_hidden: null
  vectors: null
  freeze_vectors: false
  subsample: null
optim:
  optimizer: torch.optim.AdamW
  lr: 0.001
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
  _target_: runner.data.streams.text.Text
  name: text
  path: /tmp/example_1/corpus
  text: null
  unit: null
  encoding: null
  hub: null
  subset: null
  revision: null
  split: null
  weight: 1.0
  sources: {}
  task: language_model
  mix_by: rows
  on_end: restart
  epoch_rows: null
  val_size: null
  test_size: null
  eval_rows: 5000
  eval_mb: 2.0
  split_seed: 0
  limit: null
  retries: 8
  retry_wait_s: 1.0
  fallback: sample
  origin: path
choice:
  data: text
  logger: none
  model: gru
  optim: adamw
  padding: bucketed
  refresh: never
  tokenizer: word
  trainer: cpu
