# @package _global_
# Conversations, as messages, ShareGPT, Alpaca or prompt and completion. See docs/answers.md.
#   data=chat data.path=chats.jsonl model=pretrained model.name=HuggingFaceTB/SmolLM2-135M-Instruct
defaults:
  - _table
  - _self_
  - override /tokenizer: bpe
  - override /model: transformer

data:
  _target_: runner.data.parsers.chat.Chat
  name: chat
  task: chat
  how_to_get: Give your conversations, as in data.path=chats.jsonl.
  roles: {}  # What unknown roles stand for, as in `{guest: user}`.
  stream: false  # Read the conversations as training goes.
  sources: {}  # Sources to mix, each with its own `path` and `weight`, as under data=text.
  weight: null  # This and the next ten keys are for streams and mixtures. `null` takes the default of data=text.
  mix_by: null
  on_end: null
  eval_rows: null
  eval_mb: null
  retries: null
  retry_wait_s: null
  window_scale: null
  shuffle_gb: null
  split_by: input
  hash_files: true
  suggested:
    lowercase: false
    max_length: 1024
    batch_size: 8
    max_epochs: 3
    lr: 1e-3
    dropout: 0.1
