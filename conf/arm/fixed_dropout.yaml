# @package _global_
# As fixed, with dropout.
defaults:
  - override /padding: fixed

padding: {mask: false}
model: {dropout: 0.5}
