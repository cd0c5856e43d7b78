_target_: runner.training.loggers.Csv
save_dir: null  # Log to a subfolder of this one, instead of the run's folder. Also for TensorBoard.
