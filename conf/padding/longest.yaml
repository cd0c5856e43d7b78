defaults:
  - _shared
  - _self_

_target_: runner.data.padding.Longest
