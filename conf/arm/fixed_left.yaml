# @package _global_
# As fixed, with the padding first.
defaults:
  - override /padding: fixed

padding: {mask: false, side: left}
