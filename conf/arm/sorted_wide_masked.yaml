# @package _global_
# As sorted_wide, with the padding hidden.
defaults:
  - override /padding: bucketed

padding: {mask: true, pad_to: max_length}
