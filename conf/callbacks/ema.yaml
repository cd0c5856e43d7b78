# An exponential moving average of the weights, which is what is validated, tested and saved.
ema:
  _target_: pytorch_lightning.callbacks.EMAWeightAveraging
  decay: 0.99  # The moving average of the weights covers about 1 / (1 - decay) steps.
  use_buffers: false  # Average the buffers too. This would round integer ones down.
