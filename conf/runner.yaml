# `data` comes after the groups that it picks options for. It passes them values through `data.suggested`, which they
# read with ${suggested:KEY,DEFAULT}, so that nothing leaks into an option of your own.
defaults:
  - _self_
  - tokenizer: word
  - padding: bucketed
  - refresh: never
  - model: gru
  - objective: null
  - optim: adamw
  - trainer: default
  - logger: wandb
  - callbacks: null
  - data: toxic
  - experiment: null
  - cluster: null
  - search: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0  # Seeds the weights, batches, transforms and dropout, but not the split.
name: null  # The run's name. By default it is made from the overrides.
init_from: null  # An earlier run whose model, weights and vocabulary this one starts from.
# Under `init_from`, `earlier` refuses model keys that would discard most of that run's weights, and `fitting` takes
# whichever fit. `random` takes only its architecture and vocabulary, as a control.
init_weights: earlier
fork_from: null  # The run from whose last checkpoint this one goes on. The command `fork` sets it.
cache_dir: ${oc.env:RUNNER_CACHE,'~/.cache/runner'}  # Where parsed and tokenized data is kept.

loss:
  # The share of a class label that is spread over all classes. `auto` is 0.1 for multiclass tasks, else 0.
  label_smoothing: ${suggested:label_smoothing,0.0}
  focal_gamma: 0.0  # Above 0, examples that are already right count for less (focal loss).

calibrate:
  temperature: false  # Divide the logits by the number that gives the lowest validation loss.
  thresholds: false  # Replace each label's threshold of 0.5 by the one with the best validation F1.
  precision: null  # Answer only from the confidence at which the validation rows show this precision, such as 0.97.

monitor:
  # The score that picks the best checkpoint, such as `val/auc`. By default the task chooses.
  metric: ${suggested:monitor,null}
  mode: null  # `min` or `max`, for a metric of your own.
  patience: null  # Stop after this many validations without a better score.
  # With fewer validation rows than this, a classifier keeps its later weights unless they score clearly worse. `auto`
  # is 200 for a pretrained model whose `metric` is not set, and else 0.
  min_rows: auto

checkpoint:
  every_n_steps: null  # Save this often, as well as after each validation.
  every_n_minutes: 10  # The same, by the clock.
  # 3 keeps the best and the last two checkpoints, and 2 the best and the last. With 1 a finished run keeps only the
  # best, and with 0 only `model/`. `auto` is 3 until the run has finished, and then 2.
  keep: auto

baseline:
  linear: auto  # Also score a TF-IDF linear model. `auto` does so for small tables.
  # Also score a linear model on a pretrained model's frozen outputs. `auto` does so where that is quick.
  frozen: ${when:trainer.fast_dev_run,false,auto,false}

samples:
  count: ${suggested:sample_count,4}  # How many texts a language model writes after training.
  max_length: ${suggested:sample_length,64}  # The most tokens in each.
  temperature: 1.0  # The temperature at which they are sampled.

generate:
  beams: 1  # The beams with which answers are decoded. 1 is greedy.
  max_length: 256  # The most tokens in an answer.
  # How many held-out inputs are decoded, or `null` for all. `auto` is 5,000 to test and 1,000 to validate (100 for a
  # pretrained model).
  rows: auto
  metrics: {}  # Your own scores of answers, as `{NAME: my_module.function}`.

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
