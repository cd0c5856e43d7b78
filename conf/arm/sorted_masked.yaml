# @package _global_
# As sorted, with the padding hidden.
defaults:
  - override /padding: bucketed

padding: {mask: true}
