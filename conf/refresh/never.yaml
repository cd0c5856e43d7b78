every_n_epochs: 0  # How often the transforms, and a masked language model's masks, are drawn anew. 0 is once.
splits: [train]  # The splits that are transformed. `[train,val]` makes the validation scores vary too.
transforms: []  # Functions that change rows.
batch_transforms: []  # Functions that change padded batches.
source_weights: null  # A function that sets a mixture's weights for each epoch.
stages: []  # Settings that change during training.
workers: null  # The processes that run transforms. By default all cores but one do, up to 8.
