# @package _global_
# As sorted, with dropout.
defaults:
  - override /padding: bucketed

padding: {mask: false}
model: {dropout: 0.5}
