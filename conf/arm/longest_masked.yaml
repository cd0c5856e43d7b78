# @package _global_
# As longest, with the padding hidden.
defaults:
  - override /padding: longest

padding: {mask: true}
