# @package _global_
# Does padding regularise a GRU? python -m runner -m experiment=padding_study data.path=... See docs/padding.md.
#
# The measure is the lowest val/loss. The contrasts, fixed beforehand, are:
#   the claim    fixed - sorted
#   width        sorted_wide - sorted, and fixed - longest
#   batch mates  fixed - sorted_wide
#   buckets      buckets_2 - sorted, and buckets_8 - sorted
#   side         fixed_left - fixed
#   mask         sorted_masked - sorted, and fixed_masked - fixed
#   dropout      sorted_dropout - sorted
#   controls     fixed_masked - longest_masked, and sorted_wide_masked - sorted_masked
defaults:
  - /arm: sorted
  - override /data: toxic

data:
  limit: 4000
  val_size: 0.25
  suggested:
    batch_size: 32
    dropout: 0.1
    lr: 5e-3
    max_epochs: 20
optim:
  warmup: 0.0
  decay: none
trainer:
  val_check_interval: 0.5
monitor:
  metric: val/loss
  patience: 3

hydra:
  sweeper:
    params:
      seed: 0,1,2,3,4
      arm: glob(*)
