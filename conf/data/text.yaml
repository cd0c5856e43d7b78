# @package _global_
# A language model on your own corpus: data=text data.path=corpus.txt. See docs/streams.md.
defaults:
  - override /tokenizer: bpe
  - override /model: transformer
  - override /padding: bucketed

data:
  _target_: runner.data.streams.text.Text
  name: text
  path: null          # a file, a folder, a glob, a URL or a hub id
  val_path: null      # the held-out files, whatever they are called; null: told by the names at path
  test_path: null
  text: null          # the column, if the rows have several and it is not called text
  unit: null          # a row of plain text: line (if null), paragraph or file
  header: null        # this and the next six say how to read the files; null: worked out. See docs/files.md.
  separator: null
  encoding: null
  quoting: null
  decimal: null
  sheet: null
  skip_lines: null
  hub: null
  subset: null
  revision: null
  split: null
  weight: 1.0
  sources: {}         # more of them: +data.sources.NAME.path=...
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
