# @package _global_
# Random batches at the full width, and the model sees the padding.
defaults:
  - override /padding: fixed

padding: {mask: false}
