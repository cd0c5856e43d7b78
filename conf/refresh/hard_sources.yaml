# In a mixture, a source with a high validation loss gets more weight in the next epoch.
defaults:
  - never
  - _self_

source_weights:
  _target_: runner.data.streams.weights.follow_validation_loss
  power: 1.0  # Each weight is multiplied by (the source's loss / the loss on all sources) to this power.
  max_factor: 4.0  # No weight is multiplied or divided by more than this.
