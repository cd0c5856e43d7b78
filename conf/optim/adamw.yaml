optimizer: torch.optim.AdamW
lr: ${suggested:lr,3e-3}
weight_decay: 0.01
arguments: {}  # more for the optimizer, such as betas
warmup: 0.1  # a share of the run
decay: linear  # to 0 at the run's end; or cosine, or none
