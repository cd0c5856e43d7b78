# An exponential moving average of the weights, which is what is validated, tested and saved.
ema:
  _target_: pytorch_lightning.callbacks.EMAWeightAveraging
  decay: 0.99  # averages about the last 1 / (1 - decay) steps
  use_buffers: false  # buffers are copied: averaging would round the integer ones, such as position ids, down
