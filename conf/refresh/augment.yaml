# The data's own augmentation, drawn anew each epoch.
defaults:
  - never
  - _self_

every_n_epochs: 1
splits: ${suggested:augment_splits,[train]}
transforms: ${suggested:augment,${presets.text_augment}}
batch_transforms: ${suggested:batch_augment,[]}
