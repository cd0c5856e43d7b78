# @package _global_
# A language model on your own corpus: data=text data.path=corpus.txt. See docs/streams.md.
defaults:
  - override /tokenizer: bpe
  - override /model: transformer
  - override /padding: bucketed

data:
  _target_: runner.data.parsers.text.Text
  name: text
  path: null
  val_path: null
  test_path: null
  files: null
  text: null  # The column, if the rows have several and none is called `text`.
  unit: null  # What makes a row of plain text: `line` (the default), `paragraph` or `file`.
  header: null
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
  weight: 1.0  # This source's weight in a mixture.
  sources: {}  # More sources, as in `data.sources.NAME.path=FILE`.
  task: language_model
  mix_by: rows  # Whether the weights count `rows` or `tokens`.
  on_end: restart  # When a source runs out, `restart` it, `stop` training, or `drop` it and go on.
  epoch_rows: null  # By default an epoch has as many rows as the sources, or 100,000 if their size is unknown.
  val_size: null
  test_size: null
  eval_rows: 5000  # The most rows that a source gives to each held-out split.
  eval_mb: 2.0  # The same limit in megabytes.
  split_seed: 0
  split_by: input  # `trimmed` splits by each text without the white space around it, or by a conversation's opening alone.
  limit: null
  copies: alike
  hold_out_seen: false
  drop_copies: false
  window_scale: null  # A window holds this many times 4 MB. By default it grows with the ranks and the accumulation.
  shuffle_gb: 2.0  # A large local source with up to this much text is copied to the cache, to be sampled and shuffled as a whole.
  hash_files: true  # Hash large local files at the start, so that a resume notices an edit.
  retries: 8  # How often in a row a failed remote read is tried again.
  retry_wait_s: 1.0  # The first wait, which doubles with each retry.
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
