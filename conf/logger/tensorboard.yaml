_target_: runner.training.loggers.TensorBoard
save_dir: null
