optimizer: torch.optim.AdamW  # Any torch optimizer.
# The peak learning rate. `auto` is 5e-4 for T5, 1e-5 for Whisper and 5e-5 for other pretrained models.
lr: ${suggested:lr,3e-3}
weight_decay: 0.01  # The optimizer's weight decay.
arguments: {}  # Its other arguments, such as `betas`.
groups: {}  # Settings by parameter name, as in `{head: {lr: 0.01}, bias: {weight_decay: 0}}`.
# Let the layers that are added to a pretrained model, and those of `model.boost_top_layers`, learn faster than `lr`.
boost_new_layers: true
warmup: 0.1  # The share of the run over which the rate rises.
warmup_steps: null  # The same as a number of steps.
decay: linear  # How the rate falls to 0 at the run's end: `linear`, `cosine` or `none`.
follow_max_time: true  # Let the rate fall to 0 by `trainer.max_time` too, and so depend on the clock.
schedule: null  # The `_target_` of your own schedule, in place of warm-up and decay.
