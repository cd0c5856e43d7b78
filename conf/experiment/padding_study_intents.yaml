# @package _global_
# The padding study on Banking77: python -m runner -m experiment=padding_study_intents data.path=...
#
# The measure is test/accuracy at the lowest val/loss, and the margin is 0.01. The contrasts are padding_study's.
defaults:
  - /arm: sorted
  - override /data: table
  - override /tokenizer: word
  - override /model: gru

data:
  text: text
  target: category
  suggested:
    embedding: 64
    hidden: 32
    dropout: 0.0
    label_smoothing: 0.0
    max_length: 40
    batch_size: 128
    lr: 2e-2
    max_epochs: 16
monitor:
  metric: val/loss
  patience: 4
baseline:
  linear: false

hydra:
  sweeper:
    params:
      seed: range(10)
      arm: sorted,sorted_dropout,fixed,fixed_dropout,fixed_left
