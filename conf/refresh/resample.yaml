# Equally many items of each class, drawn anew each epoch.
defaults:
  - never
  - _self_

every_n_epochs: 1
transforms:
  - {_target_: runner.data.transforms.classes.resample_classes, balance: 1.0}
