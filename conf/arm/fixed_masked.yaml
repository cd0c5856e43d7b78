# @package _global_
# As fixed, with the padding hidden.
defaults:
  - override /padding: fixed

padding: {mask: true}
