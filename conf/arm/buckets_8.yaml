# @package _global_
# Eight buckets, padded to their boundaries, and the model sees the padding.
defaults:
  - override /padding: bucketed

padding: {mask: false, buckets: 8}
