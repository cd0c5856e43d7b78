defaults:
  - adamw
  - _self_

optimizer: torch.optim.SGD
lr: 0.1
weight_decay: 0.0
arguments: {momentum: 0.9}
