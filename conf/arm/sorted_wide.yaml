# @package _global_
# The batches of sorted, at the full width.
defaults:
  - override /padding: bucketed

padding: {mask: false, pad_to: max_length}
