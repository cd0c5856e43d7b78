"""A new run's first checkpoint, made from the last one of its parent. From there on it is a resumed run."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pytorch_lightning.callbacks import WeightAveraging

from runner.console import notice
from runner.data.epoch import Position
from runner.errors import UsageError, require
from runner.models.base import Model
from runner.runs.atomic import replacing
from runner.runs.folder import RunFolder
from runner.training.experiment import Prepared
from runner.training.loop.checkpoints import Checkpoint, load_latest
from runner.training.loop.optim import Optim
from runner.training.loop.state import RunState, state_of
from runner.training.ranks.group import Ranks


@dataclass
class Fork:
    parent: RunFolder
    optim: Optim  # the parent's
    changed: Sequence[str]  # the keys whose values are not the parent's
    same_batches: bool  # so that a place within the parent's epoch means the same here
    same_scores: bool  # so that the parent's best validation can compete with those to come
    checkpoint: Checkpoint = field(default_factory=dict)
    step: int = 0

    def load(
        self, read: Callable[[Path], Checkpoint | None], model: Model, prepared: Prepared, callbacks: Sequence[Any]
    ) -> None:
        """Put the parent's last weights in the model, and fit the rest of its checkpoint to this run."""
        best_file = read(self.parent.best_checkpoint) if self.same_scores else None
        best = best_file and best_file["run"]["best"]
        del best_file
        checkpoint = load_latest(self.parent, read) or {}
        state = state_of(checkpoint)
        self._refuse_an_ended_run(state, prepared)
        if best != state.best:
            notice("The best checkpoint is chosen among this run's own validations, without those of its parent.")
            state.best, state.checks_without_gain, state.validated_step = {}, 0, -1
        if (patience := prepared.experiment.monitor.patience) and state.checks_without_gain >= patience:
            state.checks_without_gain = 0  # the parent stopped early
        self.step, state.done, position = state.step, False, state.position
        if position.epoch_steps:
            state.open_epoch = position.epoch
            if not self.same_batches:
                notice(f"The new settings make other batches, so epoch {position.epoch} begins again.")
                state.position = Position(position.epoch, cursor=position.cursor)
                state.progress, state.refresh = float(position.epoch), {}
        if not any(isinstance(callback, WeightAveraging) for callback in callbacks):
            checkpoint["state_dict"] = checkpoint.get("current_model_state", checkpoint["state_dict"])
        for keys, entry in (("refresh.stages", "stage_starts"), ("refresh.", "from_model")):
            if "feedback" in checkpoint and any(key.startswith(keys) for key in self.changed):
                checkpoint["feedback"][entry] = {}
        (optimizer,) = checkpoint["optimizer_states"]
        optimizer = self._optimizer_state(optimizer, model, prepared.experiment.optim)
        self.checkpoint = checkpoint | {"run": asdict(state), "optimizer_states": [optimizer]}

    def begin(self, folder: RunFolder, ranks: Ranks) -> Checkpoint:
        """Copy the files that go with the checkpoint, and hand that over."""
        checkpoint, self.checkpoint = self.checkpoint, {}
        sources = [self.parent.metrics_file]
        if checkpoint["run"]["best"]:
            sources += [self.parent.best_checkpoint, *self.parent.rows_dir.glob("val.*")]
        ranks.from_first(lambda: copy_from(self.parent, sources, folder))
        return checkpoint

    def _refuse_an_ended_run(self, state: RunState, prepared: Prepared) -> None:
        require(state.step, f"The run in {self.parent.path} has taken no step. Start a new run in place of a fork.")
        budgets = prepared.experiment.trainer
        for key, most, spent in (
            ("max_epochs", prepared.epochs, state.position.epoch),
            ("max_steps", budgets.max_steps, state.step),
            ("max_tokens", budgets.max_tokens, state.counts.get("real_tokens", 0)),
            ("max_time", budgets.max_seconds, state.train_seconds),
        ):
            if most is not None and spent >= most:
                raise UsageError(
                    f"The run in {self.parent.path} has reached trainer.{key}, at epoch {state.progress:.4g} and step "
                    f"{state.step}. Give the fork a higher trainer.{key}, which counts from the start of that run."
                )

    def _optimizer_state(self, stored: dict[str, Any], model: Model, optim: Optim) -> dict[str, Any]:
        """Keep what the optimizer knows of each weight. A group takes the settings that it lacks from the new run."""
        if self.optim.lr_is_auto:
            self.optim.lr = model.default_lr
        if self.optim == optim and optim.is_constant:  # a callback may have set the rates
            return stored
        then, now = self.optim.build(model), optim.build(model)
        places = {weight: place for place, weight in enumerate(_weights(now))}
        groups = [{"params": [places[weight] for weight in group["params"]]} for group in now.param_groups]
        if type(then) is not type(now) or then.defaults.get("amsgrad") != now.defaults.get("amsgrad"):
            notice("The fork has another kind of optimizer, which starts without the earlier one's state.")
            return {"state": {}, "param_groups": groups}
        earlier = _weights(then)
        states = {places[earlier[place]]: state for place, state in stored["state"].items()}
        return stored | {"state": states, "param_groups": groups}


def _weights(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def copy_from(parent: RunFolder, sources: Sequence[Path], folder: RunFolder) -> None:
    """Copy those of the parent's files and folders that exist to the same places in `folder`."""
    for source in filter(Path.exists, sources):
        with replacing(folder.path / source.relative_to(parent.path)) as draft:
            shutil.copytree(source, draft) if source.is_dir() else shutil.copyfile(source, draft)
