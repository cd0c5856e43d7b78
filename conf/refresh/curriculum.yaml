# The shorter half of the texts in the first epoch, and all of them after it.
defaults:
  - never
  - _self_

transforms:
  - {_target_: runner.data.transforms.text.keep_shortest, share: 0.5}
stages:
  - {epoch: 1, transforms: []}
