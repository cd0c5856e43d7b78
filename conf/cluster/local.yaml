# @package _global_
# With -m: a rehearsal of cluster=slurm on this machine. Every job starts at once.
defaults:
  - override /hydra/launcher: submitit_local

presets:
  fallback: error

hydra:
  launcher:
    timeout_min: 240
