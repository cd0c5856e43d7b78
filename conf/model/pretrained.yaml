_target_: runner.models.options.pretrained
name: null  # a hub id or a folder
revision: null
dropout: null  # null: the model's own
pooling: null  # null: mean
head_hidden: null
requires:
  tokenizer: pretrained
suggested:
  lr: 5e-5
