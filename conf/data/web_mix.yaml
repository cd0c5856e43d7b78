# @package _global_
# A language model on C4 and WikiText, streamed and mixed. See docs/streams.md.
defaults:
  - override /tokenizer: bpe
  - override /model: transformer
  - override /padding: bucketed

data:
  _target_: runner.data.streams.text.TextMix
  name: web_mix
  path: null          # a folder that holds c4 and wikitext; or give each source its own path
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
  mix_by: rows        # what the weights count: rows or tokens
  on_end: restart     # when a source runs out: restart it, stop training, or drop it and go on
  epoch_rows: null    # null: as many as the sources hold; 100,000 if their size is unknown
  val_size: null      # 0.1 each, where a source has no such split
  test_size: null
  eval_rows: 5000     # with eval_mb, caps the validation and the test rows of each source
  eval_mb: 2.0
  split_seed: 0
  limit: null
  retries: 8
  retry_wait_s: 1.0   # doubles with each retry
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
