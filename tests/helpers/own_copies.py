"""A way to get a finished run and a killed one for the price of one training."""

import os
import shutil

import pytorch_lightning as lightning


class CopyOnce(lightning.Callback):
    """Copies the run's folder at the second batch of the second epoch."""

    def __init__(self, source: str, copy: str):
        self.source, self.copy = source, copy

    def on_train_batch_start(self, trainer, module, batch, number):
        if (trainer.current_epoch, number) == (1, 1) and not os.path.exists(self.copy):
            shutil.copytree(self.source, self.copy)
