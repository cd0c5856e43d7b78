# Rows with a high training loss come more often, and easy ones less often. An epoch keeps its number of items.
defaults:
  - never
  - _self_

every_n_epochs: 1
transforms:
  # `share` of the items is drawn by the rank of their latest loss to the `power`, and the rest evenly. With these
  # values the hardest row comes twice an epoch, and the easiest in every second epoch.
  - {_target_: runner.data.transforms.losses.hard_examples, share: 0.5, power: 2.0}
