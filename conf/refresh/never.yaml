every_n_epochs: 0  # 0: transforms, if there are any, are drawn once
splits: [train]
transforms: []
batch_transforms: []
stages: []
workers: null  # processes for the transforms; null: a core each, leaving one, and 8 at most
