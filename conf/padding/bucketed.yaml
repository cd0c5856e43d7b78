defaults:
  - _shared
  - _self_

_target_: runner.data.padding.Bucketed
buckets: null  # A number of buckets, or a list of their boundaries. By default items are sorted by length.
pad_to: bucket  # Pad a batch to the upper end of its `bucket`, to its `longest` item, or to `max_length`.
