"""Sets the learning rates before each step, from the share of the run that is done.

That share is the largest over the run's budgets: epochs, steps, tokens and time. The little that has to be remembered
stands in the optimizer's parameter groups, so it is saved and restored with them.
"""

import warnings
from typing import Any

import pytorch_lightning as lightning
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from runner.console import notice
from runner.data.batch import Batch
from runner.data.epoch import Step
from runner.errors import UsageError, require
from runner.training.experiment import Prepared
from runner.training.loop.optim import Scheduler
from runner.training.loop.state import RunState
from runner.training.ranks.group import Ranks

# The schedule ignores this first share of trainer.max_time. Otherwise a slow start would let the clock set the first
# rates of a run that ends long before its time is up, and that run could not be repeated.
_START_UP_SHARE = 0.01
_COUNT = "scheduler_steps"  # in the first parameter group, which is saved with the optimizer


class Schedule(lightning.Callback):
    """Makes the optimizer and sets its rates. It goes before all other callbacks, so that they see the true rates."""

    def __init__(self, prepared: Prepared, state: RunState, ranks: Ranks) -> None:
        self.prepared, self.state, self.ranks = prepared, state, ranks
        self.optim, self.budgets = prepared.experiment.optim, prepared.experiment.trainer
        self.learning_rate = 0.0  # of the group at optim.lr, or else of the first
        self.progress = 0.0  # the share of the run that the rates were last set for
        self.tokens_are_spent = False  # once the step that is under way has ended
        self._peaks: list[float] = []
        self._scheduler: _TorchScheduler | None = None
        self._step: Step | None = None
        self._rates_after_step: list[float] = []
        self._told: set[str] = set()

    def make_optimizer(self, model: nn.Module, scales_loss: bool = False) -> Optimizer:
        optimizer: Optimizer = self.optim.build(model, scales_loss)
        optimizer.register_load_state_dict_pre_hook(_with_own_settings)
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        if self.optim.groups or len(self._peaks) > 1:
            self._tell(_describe_groups(optimizer))
        if isinstance(scheduler := self.optim.schedule, Scheduler):
            self._scheduler = _TorchScheduler(scheduler, optimizer)
            self._tell(
                f"{scheduler.name} is stepped after each {scheduler.interval} (optim.schedule.interval). It counts by "
                "itself, so it cannot follow trainer.max_epochs, max_steps, max_tokens or max_time."
            )
        return optimizer

    def on_train_epoch_start(self, trainer: lightning.Trainer, module: Any) -> None:
        """Let callbacks that look now see the schedule's value where the epoch starts."""
        self._set_rates(trainer.optimizers[0], self.state.position.epoch, None)

    def on_train_batch_start(self, trainer: lightning.Trainer, module: Any, batch: Batch, batch_idx: int) -> None:
        step = batch.position.step
        if step is not self._step:  # the batches of an accumulation share their step
            self._step = step
            self._set_rates(trainer.optimizers[0], step.window.epoch, step)

    def on_train_batch_end(self, trainer: lightning.Trainer, *hook_arguments: Any, **more: Any) -> None:
        self._rates_after_step = [group["lr"] for group in trainer.optimizers[0].param_groups]

    def on_train_end(self, trainer: lightning.Trainer, module: Any) -> None:
        state, tokens = self.state, self.state.counts.get("real_tokens", 0)
        self._step = None  # it holds a window of data
        if state.progress >= self.prepared.epochs and tokens < (self.budgets.max_tokens or 0):
            self._tell(
                f"The last epoch ended at {tokens:,} tokens, before trainer.max_tokens. Raise trainer.max_epochs."
            )
        if state.step < (self.optim.warmup_steps or 0):
            self._tell(f"Warning: the run ended at step {state.step}, within its warm-up. Lower optim.warmup_steps.")

    def _set_rates(self, optimizer: Optimizer, epoch: int, step: Step | None) -> None:
        groups = optimizer.param_groups
        done = self.progress = self.share_done(step)
        if self._scheduler is not None:
            self._scheduler.advance(self.state.step, epoch)
        elif not self.optim.is_constant:  # constant rates are left alone, for a callback to change
            if any(group["lr"] != rate for group, rate in zip(groups, self._rates_after_step, strict=False)):
                self._tell(
                    "Warning: a callback changed a learning rate, and the schedule overwrites it. To leave the rates "
                    "to the callback, set optim.schedule=null optim.warmup=0 optim.decay=none."
                )
            for number, group in enumerate(groups):
                # A group that a callback adds later peaks at the rate that it came with.
                peak = group.setdefault("initial_lr", self._peaks[number] if number < len(self._peaks) else group["lr"])
                if peak is not None:
                    group["lr"] = self._rate(peak, done, step, groups[0])
        self._rates_after_step = [group["lr"] for group in groups]
        self.learning_rate = groups[self._peaks.index(self.optim.lr) if self.optim.lr in self._peaks else 0]["lr"]

    def _rate(self, peak: float, done: float, step: Step | None, memory: dict[str, Any]) -> float:
        warmup_steps = self.optim.warmup_steps
        if warmup_steps is None:
            return self.optim.rate(done, peak)
        if self.state.step < warmup_steps:
            return peak * (self.state.step + (0.5 if step else 0)) / warmup_steps
        # The decay takes the rest of the run, from the share that was done when the warm-up ended.
        if "warmup_share" not in memory:
            # A fork comes here later, and works out what that share is of its own length.
            memory["warmup_share"] = self.share_done(None) * (warmup_steps / max(self.state.step, 1))
        return self.optim.rate(done, peak, min(memory["warmup_share"], done))

    def share_done(self, step: Step | None) -> float:
        """Return the share done mid-step, so that no step has a rate of 0. Without a step, return it as of now."""
        state, budgets = self.state, self.budgets
        progress = (step.progress_before + step.progress) / 2 if step else state.progress
        shares = [progress / self.prepared.epochs]
        if budgets.max_steps:
            shares.append((state.step + (0.5 if step else 0)) / budgets.max_steps)
        if budgets.max_tokens:
            before = state.counts.get("real_tokens", 0)
            after = before + (step.counts()["real_tokens"] if step else 0)
            self.tokens_are_spent = after >= budgets.max_tokens
            shares.append((before + min(after, budgets.max_tokens)) / 2 / budgets.max_tokens)
        if (
            budgets.max_seconds
            and self.optim.follow_max_time
            and self._scheduler is None
            and not self.optim.is_constant
        ):
            shares.append(self._share_of_time(budgets.max_seconds, max(shares)))
        return min(max(shares), 1.0)

    def _share_of_time(self, max_seconds: int, other_share: float) -> float:
        (milliseconds,) = self.ranks.greatest(round(1000 * self.state.train_seconds))  # each rank has its own clock
        share = (milliseconds / 1000 / max_seconds - _START_UP_SHARE) / (1 - _START_UP_SHARE)
        if share > other_share:
            self._tell("The schedule follows trainer.max_time, so this run depends on the clock and will not repeat.")
        return share

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            notice(message)


def _with_own_settings(optimizer: Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
    """Keep the settings that a checkpoint lacks, as a fork's does, and the kernel that suits this hardware."""
    groups = [dict(group) for group in stored["param_groups"]]
    for group, own in zip(groups, optimizer.param_groups, strict=False):
        group |= {key: value for key, value in own.items() if key not in group or key in ("fused", "foreach")}
    return stored | {"param_groups": groups}


class _TorchScheduler:
    """Runs a scheduler of torch's kind, so that it resumes exactly with no state of its own saved."""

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


def _describe_groups(optimizer: Optimizer) -> str:
    lines = ["Parameter groups:"]
    for number, group in enumerate(optimizer.param_groups, 1):
        size = sum(parameter.numel() for parameter in group["params"])
        settings = "".join(f", {key} {group[key]:g}" for key in ("lr", "weight_decay") if group.get(key) is not None)
        lines.append(f"  {group.get('name', number)}: {size:,} weights in {len(group['params'])} tensors{settings}")
    return "\n".join(lines)
