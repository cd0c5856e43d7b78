# The keys that every trainer option has. Most have the names that Lightning gives them.

# The number of epochs. 0 only evaluates. `auto` is √(50,000 / training rows), kept from 2 to 40, so 1,000 rows get 7.
max_epochs: ${suggested:max_epochs,auto}
# With `max_epochs=auto`, add epochs until the run has this many steps × log₂(classes), but not beyond 20 epochs.
auto_steps: ${suggested:auto_steps,null}
max_steps: null  # Stop after this many steps.
max_tokens: null  # Stop after this many tokens, without padding.
max_time: null  # Stop after `DD:HH:MM:SS`. Such a run does not repeat exactly.
accelerator: auto  # `cpu` or `gpu`. `auto` takes a GPU if there is one.
devices: 1  # The ranks on each node. `auto` is one for each GPU.
num_nodes: 1  # The number of machines.
strategy: auto  # `ddp`, `fsdp` to divide the model among the ranks, or a `_target_`. `auto` is DDP on several ranks.
# `auto` is `bf16-mixed` on a GPU that has it. A CPU that has it trains a pretrained model in it, and the default model
# on a large table. Otherwise it is `32-true`.
precision: auto
accumulate_grad_batches: 1  # The batches in one step.
gradient_clip_val: 1.0  # Where gradients are clipped.
gradient_clip_algorithm: norm  # Clip by `norm` or by `value`.
check_val_every_n_epoch: ${suggested:check_val_every_n_epoch,1}  # Validate after this many epochs.
val_check_interval: null  # Also validate after this share of an epoch, or this many batches.
log_every_n_steps: 50  # How often the training loss is logged.
deterministic: false  # Use only the kernels that repeat exactly on a GPU.
detect_anomaly: false  # Turn on torch's anomaly detection.
enable_progress_bar: true  # Show the progress.
fast_dev_run: false  # Try the whole run, with this many steps and a few held-out rows.
overfit_batches: 0  # Repeat this many batches as every epoch.
profiler: null  # A Lightning profiler, such as `simple`.
shortcuts: true  # Run a pretrained model by quicker code, and let `precision=auto` train in bf16 on a CPU.
compile: false  # Use `torch.compile` for the training steps.
