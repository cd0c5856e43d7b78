_target_: runner.training.loggers.Logger
