optimizer: torch.optim.AdamW
lr: ${suggested:lr,3e-3}
weight_decay: 0.01
arguments: {}  # more for the optimizer, such as betas
groups: {}  # by parameter name, as in {head: {lr: 0.01}, bias: {weight_decay: 0}}
warmup: 0.1  # a share of the run
warmup_steps: null  # in place of warmup
decay: linear  # to 0 at the run's end; or cosine, or none
schedule: null  # in place of warmup and decay: a function of the share done, or a scheduler's _target_
