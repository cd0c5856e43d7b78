# @package _global_
# A masked language model on your own corpus, with new masks in each epoch. See docs/streams.md.
defaults:
  - text
  - _self_
  - override /refresh: augment

data:
  name: masked_text
  task: masked_lm
  suggested:
    augment: []
