"""Built-in tasks with one method changed, and a callback that ends a run early."""

from pytorch_lightning import Callback
from sklearn.metrics import matthews_corrcoef

import runner
from runner.tasks import Binary, Regression


class WithMcc(Binary):
    def metrics(self, scored, rows):
        mcc = matthews_corrcoef(self.target.truth(rows), self.decide(scored.predictions))
        return super().metrics(scored, rows) | {"mcc": mcc, "accuracy": 7.0}


class WithBias(Regression):
    def row_metrics(self, scored, rows):
        errors = (scored.predictions - self.target.truth(rows))[:, 0]
        return super().row_metrics(scored, rows) | {"bias": runner.RowMetric.mean(errors)}


class PowerCut(Callback):
    at_step = None

    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == self.at_step:
            raise KeyboardInterrupt
