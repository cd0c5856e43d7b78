seed: 0
name: null
cache_dir: /tmp/example/cache
monitor:
  metric: null
  mode: null
  patience: null
checkpoint:
  every_n_steps: null
  every_n_minutes: 10
samples:
  count: 4
  max_length: 64
  temperature: 1.0
tokenizer:
  _target_: runner.data.encoders.vocabulary.Characters
  vocab_size: 1000
  min_count: 1
  lowercase: false
  fit_fraction: 1.0
padding:
  max_length: null
  batch_size: 16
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
  workers: null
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
  lr: 0
  weight_decay: 0.01
  arguments: {}
  warmup: 0.1
  decay: linear
trainer:
  max_epochs: 1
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
  _target_: runner.data.audio.source.Audio
  name: audio
  path: /tmp/example/clips.tsv
  origin: path
  fallback: error
  subset: null
  split: null
  revision: null
  text: null
  target: null
  categorical: null
  numeric: null
  extra: null
  id: null
  group: null
  task: ctc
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
  how_to_get: Give a table of paths and transcripts, or a hub id, as in data.path=clips.tsv.
  audio: null
  clips: null
  duration: null
  max_unusable: 0.1
  sample_rate: 8000
  mel_bins: 4
  normalize:
    case: auto
    punctuation: remove
    keep: ''
    replace: {}
    language: null
choice:
  data: audio
  logger: none
  model: gru
  optim: adamw
  padding: bucketed
  refresh: never
  tokenizer: char
  trainer: cpu
