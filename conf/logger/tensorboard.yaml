_target_: runner.training.loggers.TensorBoard
save_dir: null  # null: tensorboard/ in the run's folder; else a subfolder here for each run
