# @package _global_
# A language model on C4 and WikiText, streamed and mixed. See docs/streams.md.
defaults:
  - override /tokenizer: bpe
  - override /model: transformer
  - override /padding: bucketed

data:
  _target_: runner.data.parsers.text.TextMix
  name: web_mix
  path: null  # A folder that holds c4 and wikitext. You can also give each source its own path.
  sources:
    c4:
      path: null
      val_path: null
      test_path: null
      hub: allenai/c4
      subset: en
      revision: null
      split: null
      text: text
      unit: null
      encoding: null
      weight: 0.7
      on_end: null
    wikitext:
      path: null
      val_path: null
      test_path: null
      hub: Salesforce/wikitext
      subset: wikitext-103-raw-v1
      revision: null
      split: null
      text: text
      unit: null
      encoding: null
      weight: 0.3
      on_end: null
  task: language_model
  mix_by: rows
  on_end: restart
  epoch_rows: null
  val_size: null
  test_size: null
  eval_rows: 5000
  eval_mb: 2.0
  split_seed: 0
  split_by: input
  limit: null
  copies: alike
  hold_out_seen: false
  drop_copies: false
  window_scale: null
  shuffle_gb: 2.0
  hash_files: true
  retries: 8
  retry_wait_s: 1.0
  fallback: sample
  origin: null
  suggested:
    max_length: 256
    batch_size: 16
    lr: 1e-3
    max_epochs: 1
    lowercase: false
    dropout: 0.1
    augment: ${presets.text_augment}
