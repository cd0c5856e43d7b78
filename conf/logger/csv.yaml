_target_: runner.training.loggers.Csv
save_dir: null  # null: csv/ in the run's folder; else a subfolder here for each run
