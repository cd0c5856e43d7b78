# @package _global_
# With -m: one SLURM job for each run, requeued and resumed after pre-emption or its time limit. See docs/gpus.md.
defaults:
  - override /hydra/launcher: submitit_slurm
  - override /trainer: gpu

presets:
  fallback: error  # data.fallback: a node without the data must not train on the sample

hydra:
  launcher:
    nodes: ${trainer.num_nodes}
    tasks_per_node: 1  # which starts that node's ranks
    gpus_per_node: ${trainer.devices}
    cpus_per_task: 8
    mem_gb: 32
    timeout_min: 240
    signal_delay_s: 300  # before the time limit: to end a step, save, and close W&B
    max_num_timeout: 20
    additional_parameters: {requeue: true}
