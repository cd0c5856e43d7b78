"""Lightning callbacks as a user would write them."""

import json
import signal
import warnings
from pathlib import Path

import numpy as np
import pytorch_lightning as lightning
import torch
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy


class Diary(lightning.Callback):
    """Keeps every hook call in its state, with what the trainer showed then."""

    def __init__(self) -> None:
        self.calls = []

    def note(self, hook, trainer, *more):
        self.calls.append([hook, trainer.current_epoch, trainer.global_step, *more])

    def on_train_epoch_start(self, trainer, module):
        self.note("start", trainer, trainer.max_epochs)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.note("batch", trainer, index, batch.position.step.window.epoch, trainer.is_last_batch)

    def on_validation_epoch_end(self, trainer, module):
        self.note("val", trainer, float(trainer.callback_metrics["val/loss"]))

    def on_train_epoch_end(self, trainer, module):
        self.note("end", trainer, float(trainer.callback_metrics.get("val/loss", -1)))

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class SignalInValidation(lightning.Callback):
    armed = False

    def on_validation_batch_start(self, trainer, module, batch, index):
        if self.armed and trainer.current_epoch == 1:
            signal.raise_signal(signal.SIGTERM)


class Weights(lightning.Callback):
    steps = []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.steps.append({name: value.clone() for name, value in module.model.state_dict().items()})


class Logs(lightning.Callback):
    def on_validation_batch_end(self, trainer, module, outputs, batch, index):
        self.log("own/rows", float(len(batch.rows)))

    def on_train_epoch_end(self, trainer, module):
        self.log("own/epoch", trainer.current_epoch)
        self.log("own/whole", torch.tensor(1))  # Lightning warns of an integer tensor
        warnings.warn("a warning of the user's own", stacklevel=1)


class StopAt(lightning.Callback):
    def __init__(self, batch: int) -> None:
        self.batch = batch

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        trainer.should_stop = trainer.should_stop or index == self.batch


class KeepsAnArray(lightning.Callback):
    def state_dict(self):
        return {"seen": np.zeros(2)}


class FromTheOtherPackage(type("Callback", (), {"__module__": "lightning.pytorch.callbacks.callback"})):
    pass


class _Noting:
    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = Path(path)

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        self.path.write_text(json.dumps([self.world_size, Path(filepath).name]))
        super().save_checkpoint(checkpoint, filepath, storage_options)


class NotingOne(_Noting, SingleDeviceStrategy):
    pass


class NotingMany(_Noting, DDPStrategy):
    pass
