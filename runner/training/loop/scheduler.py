"""Runs a learning rate scheduler of torch's kind, so that it resumes exactly with no state of its own saved."""

import warnings
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from runner.errors import UsageError, require
from runner.training.loop.optim import Scheduler

_COUNT = "scheduler_steps"  # in the first parameter group, which is saved with the optimizer


class RunningScheduler:
    def __init__(self, settings: Scheduler, optimizer: Optimizer) -> None:
        self.settings, self.optimizer, self.count = settings, optimizer, 0
        rates = {group["lr"] for group in optimizer.param_groups}
        try:
            self.scheduler = settings.make(optimizer)
        except (TypeError, ValueError, KeyError) as error:
            raise UsageError(f"optim.schedule={settings.name}: {error}") from None
        require(
            hasattr(self.scheduler, "step"),
            f"optim.schedule={settings.name} takes an optimizer, so it has to return a scheduler that has a step().",
        )
        require(
            not isinstance(self.scheduler, ReduceLROnPlateau),
            f"optim.schedule={settings.name} needs a validation score, which a schedule does not get. Lower the "
            "optimizer's rates from a callback, with optim.schedule=null optim.warmup=0 optim.decay=none.",
        )
        require(
            len(rates) == 1 or len({group.get("initial_lr", id(group)) for group in optimizer.param_groups}) > 1,
            f"optim.schedule={settings.name} gives every parameter group the same rate, so their own cannot apply. "
            "Give it a list of rates, one for each group.",
        )
        self._first_settings = self._group_settings()

    def advance(self, step: int, epoch: int) -> None:
        """Set the rates for the step that follows `step` steps and `epoch` epochs."""
        saved_count = self.optimizer.param_groups[0].get(_COUNT, 0)
        if saved_count > self.count:  # the optimizer came from a checkpoint, so replay the steps behind it
            saved = self._group_settings()
            self._set_groups(self._first_settings)
            self._step_to(saved_count)
            self._set_groups(saved)
        self._step_to(step if self.settings.interval == "step" else epoch)
        self.optimizer.param_groups[0][_COUNT] = self.count

    def _step_to(self, count: int) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r".*`optimizer\.step\(\)`")  # a replay takes no optimizer steps
            while self.count < count:
                try:
                    self.scheduler.step()
                except ValueError as error:
                    raise UsageError(
                        f"optim.schedule={self.settings.name} ended before the run did: {error} Give it the run's "
                        "length, or end the run with it by setting trainer.max_steps."
                    ) from None
                self.count += 1

    def _group_settings(self) -> list[dict[str, Any]]:
        return [{key: group[key] for key in group.keys() - {"params"}} for group in self.optimizer.param_groups]

    def _set_groups(self, settings: list[dict[str, Any]]) -> None:
        for group, values in zip(self.optimizer.param_groups, settings, strict=False):
            group.update(values)
