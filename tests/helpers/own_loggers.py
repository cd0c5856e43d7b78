"""A logger and a callback as users write them."""

import pytorch_lightning as lightning


class Keeper(lightning.loggers.Logger):
    name, version, latest = "keeper", 0, None

    def __init__(self):
        super().__init__()
        self.points, self.config, self.status = [], None, None
        Keeper.latest = self

    def log_hyperparams(self, params):
        self.config = params

    def log_metrics(self, metrics, step=None):
        self.points.append({**metrics, "step": step})

    def finalize(self, status):
        self.status = status


class Reporter(lightning.Callback):
    def on_train_batch_end(self, trainer, module, *hook_arguments):
        self.log("own/step", float(trainer.global_step))

    def on_train_epoch_end(self, trainer, module):
        self.log("own/epoch", float(trainer.current_epoch))
        print(f"The first logger is a {type(trainer.logger).__name__}.")
