# `data` comes after the groups that it picks options for. It passes them values through `data.suggested`, which they
# read with ${suggested:KEY,DEFAULT}, so that nothing leaks into an option of your own.
defaults:
  - _self_
  - tokenizer: word
  - padding: bucketed
  - refresh: never
  - model: gru
  - optim: adamw
  - trainer: default
  - logger: wandb
  - callbacks: null
  - data: toxic
  - experiment: null
  - cluster: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
name: null  # null: after the overrides
init_from: null  # an earlier run, whose model, weights and vocabulary this one starts from
cache_dir: ${oc.env:RUNNER_CACHE,'~/.cache/runner'}

loss:  # for class labels, and in training only: validation and test report the plain loss
  label_smoothing: ${suggested:label_smoothing,0.0}
  focal_gamma: 0.0  # above 0: examples that are already right count for less

calibrate:  # for class labels: fitted on the validation rows, then used for the test and saved. See docs/predicting.md.
  temperature: false  # divide the logits by the number that gives the lowest loss
  thresholds: false  # binary and multilabel: for each label, the threshold with the best F1, in place of 0.5

monitor:
  metric: ${suggested:monitor,null}  # picks the best checkpoint; null: the task's own, such as val/auc
  mode: null  # min or max; needed only for a metric of your own
  patience: null  # stop after this many validations without a better score

checkpoint:  # beside the one after each validation
  every_n_steps: null
  every_n_minutes: 10
  keep: 3  # best, last and the one before it. 2: without that one; 1: only the best, once the run has finished

baseline:  # what a run is measured against, beside the constant answer. See docs/results.md.
  linear: auto  # a TF-IDF linear model; auto: only where that takes a few seconds

samples:  # what a language model writes at the end
  count: ${suggested:sample_count,4}
  max_length: ${suggested:sample_length,64}
  temperature: 1.0

generate:  # how data=seq2seq and data=chat decode the held-out inputs. See docs/generating.md.
  beams: 1
  max_length: 256  # new tokens
  rows: auto  # inputs decoded of each split; 0: none, null: all; auto: 5,000 to test, and fewer to validate
  metrics: {}  # NAME: my_module.function, which takes the outputs and their lists of references

presets:
  text_augment:
    - {_target_: runner.data.transforms.text.token_dropout, p: 0.1}
    - {_target_: runner.data.transforms.text.token_swap, p: 0.05}

hydra:
  output_subdir: null
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}_sweep
    subdir: ${hydra.job.num}
