# @package _global_
# Does padding regularise a GRU? python -m runner -m experiment=padding_study data.path=... See docs/padding.md.
#
# The measure is test/auc at the lowest val/loss, and the margin is 0.005. The contrasts, fixed beforehand, are:
#   the claim    fixed - sorted, and fixed_dropout - sorted_dropout
#   the control  sorted_dropout - sorted, and fixed_dropout - fixed
#   the side     fixed_left - fixed
defaults:
  - /arm: sorted
  - override /data: toxic
  - override /tokenizer: word
  - override /model: gru

data:
  limit: 12000
  val_size: 0.25
  suggested:
    embedding: 64
    hidden: 32
    dropout: 0.0
    max_length: 100
    batch_size: 128
    lr: 1e-2
    max_epochs: 6
monitor:
  metric: val/loss
  patience: 2
baseline:
  linear: false

hydra:
  sweeper:
    params:
      seed: range(8)
      arm: sorted,sorted_dropout,fixed,fixed_dropout,fixed_left
