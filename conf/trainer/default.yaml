max_epochs: ${suggested:max_epochs,auto}  # auto: more for fewer rows and more classes; 0: only evaluate
auto_steps: ${suggested:auto_steps,null}  # auto also lasts this many steps x log2(classes), up to 20 epochs
max_steps: null
max_tokens: null  # real tokens, over all ranks
max_time: null  # DD:HH:MM:SS
accelerator: auto  # a GPU if there is one
devices: 1  # ranks on each node; auto: one for every GPU
num_nodes: 1
strategy: auto  # ddp on several ranks, or {_target_: ...}
precision: auto  # bf16-mixed on a GPU that has it, and to train a pretrained model on such a CPU; else 32-true
accumulate_grad_batches: 1
gradient_clip_val: 1.0
gradient_clip_algorithm: norm
check_val_every_n_epoch: ${suggested:check_val_every_n_epoch,1}
val_check_interval: null  # also within an epoch: a share of it, or a number of batches
log_every_n_steps: 50
deterministic: false  # on a GPU, exact repeats and resumes need true
detect_anomaly: false
enable_progress_bar: true
fast_dev_run: false  # or a number of steps: try the whole run on a few rows
overfit_batches: 0  # repeat this many batches as every epoch
profiler: null
compile: false  # torch.compile, for the training steps
