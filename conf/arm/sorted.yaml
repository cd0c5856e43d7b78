# @package _global_
# Batches of like length, tight, and the model sees what little padding there is.
defaults:
  - override /padding: bucketed

padding: {mask: false}
