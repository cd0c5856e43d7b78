# @package _global_
# Random batches, each as wide as its longest row, and the model sees the padding.
defaults:
  - override /padding: longest

padding: {mask: false}
