defaults:
  - _shared
  - _self_

_target_: runner.data.padding.Bucketed
buckets: null  # a count, a list of boundaries, or null for batches sorted by length
pad_to: bucket  # its boundary; or longest, or max_length
