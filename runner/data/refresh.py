"""What holds in which epoch: the stage's settings, and which draw of the transforms."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from runner.data.feedback import FROM_TRAINING
from runner.data.padding import Padding
from runner.data.streams.weights import SourceWeights
from runner.data.transforms.apply import Transform
from runner.data.transforms.batches import BatchTransform
from runner.errors import require

NOT_STARTED = sys.maxsize  # the epoch of a stage that is waiting for its plateau


@dataclass(frozen=True)
class Stage:
    """All that can change during a run, from `epoch` on. A negative epoch counts from the end."""

    epoch: int
    padding: Padding
    every_n_epochs: int = 0  # 0: drawn once
    transforms: Sequence[Transform] = ()
    batch_transforms: Sequence[BatchTransform] = ()
    data: Mapping[str, Any] = field(default_factory=dict)
    source_weights: SourceWeights | None = None
    plateau: int = 0  # if above 0, the stage starts after this many validations without a better score

    @property
    def runs_model(self) -> bool:
        return any("model" in transform.asks for transform in self.transforms)

    @property
    def functions(self) -> list[Transform | SourceWeights]:
        """All that may ask for feedback."""
        on_batches = [transform for entry in self.batch_transforms for transform in entry.rotation]
        return [*self.transforms, *on_batches, *([self.source_weights] if self.source_weights else [])]


@dataclass(frozen=True)
class Refresh:
    stages: Sequence[Stage]  # the run's own settings at epoch 0, then refresh.stages
    splits: Sequence[str] = ("train",)
    workers: int = 0

    def within(self, epochs: int) -> "Refresh":
        """Count every stage's epoch from the start, and check that it comes within the run."""
        stages = [
            replace(stage, epoch=stage.epoch + epochs if stage.epoch < 0 else stage.epoch) for stage in self.stages
        ]
        earliest = -1  # the first epoch at which the stage before can start
        for number, (given, stage) in enumerate(zip(self.stages[1:], stages[1:], strict=True)):
            if stage.plateau:
                earliest = max(earliest, 0) + 1
                require(
                    earliest < epochs,
                    f"refresh.stages.{number} waits for a plateau, so it cannot start before epoch {earliest}, and the "
                    f"run has epochs 0 to {epochs - 1}. Raise trainer.max_epochs.",
                )
                continue
            require(
                0 <= stage.epoch < epochs,
                f"refresh.stages.{number} starts at epoch {given.epoch}, and the run has epochs 0 to {epochs - 1}. "
                "Raise trainer.max_epochs, or move the stage.",
            )
            require(
                stage.epoch > earliest,
                f"refresh.stages.{number} does not start after the stage before it. List stages in the order "
                "of epochs.",
            )
            earliest = stage.epoch
        return replace(self, stages=stages)

    def stage(self, epoch: int) -> Stage:
        return next(stage for stage in reversed(self.stages) if stage.epoch <= epoch)

    @property
    def reachable(self) -> list[Stage]:
        """The stages, without the run's own settings if a stage replaces them from epoch 0 on."""
        is_replaced = len(self.stages) > 1 and self.stages[1].epoch == 0
        return list(self.stages[1:] if is_replaced else self.stages)

    def plateau_after(self, epoch: int) -> int | None:
        """Return the place in `stages` of the stage that follows this epoch's, if it starts on a plateau."""
        following = 1 + max(number for number, stage in enumerate(self.stages) if stage.epoch <= epoch)
        return following if following < len(self.stages) and self.stages[following].plateau else None

    def started(self, epochs: Mapping[int, int]) -> "Refresh":
        """Return a copy in which the stages at these places in `stages` start at these epochs."""
        stages = [replace(stage, epoch=epochs.get(number, stage.epoch)) for number, stage in enumerate(self.stages)]
        return replace(self, stages=stages)

    def draw(self, epoch: int) -> int:
        """Return the epoch of the latest refresh. It is worked out, not counted, so a resumed run keeps the phase."""
        every = self.stage(epoch).every_n_epochs
        return epoch - epoch % every if every else 0

    def refreshes_at(self, epoch: int) -> bool:
        """Tell whether this epoch's items differ from those of the one before."""
        now, before = list(self.stage(epoch).transforms), list(self.stage(epoch - 1).transforms) if epoch else []
        return now != before or bool(now and self.draw(epoch) != self.draw(epoch - 1))

    def latest(self, epoch: int) -> int:
        """Return the epoch at which this epoch's items were drawn. Unlike `draw`, it counts a change of transforms."""
        candidates = [self.draw(epoch), *(stage.epoch for stage in self.stages if 0 < stage.epoch <= epoch)]
        return max(filter(self.refreshes_at, candidates), default=0)

    def asks_for(self, name: str) -> bool:
        return any(name in function.asks for stage in self.reachable for function in stage.functions)

    @property
    def depends_on_training(self) -> list[str]:
        """The reasons, if there are any, why an epoch cannot be built before the one before it has been trained."""
        return self.needs(*FROM_TRAINING, "model")

    def needs(self, *names: str) -> list[str]:
        """Say which functions ask for these kinds of feedback, and which stages wait for a plateau."""
        reasons = [
            f"{function.name} asks for `{name}`"
            for stage in self.reachable
            for function in stage.functions
            for name in function.asks
            if name in names
        ]
        waiting = [number for number, stage in enumerate(self.stages[1:]) if stage.plateau]
        return [*dict.fromkeys(reasons), *(f"refresh.stages.{number} starts on a plateau" for number in waiting)]

    def is_known_in_advance(self, epoch: int) -> bool:
        """Tell whether this epoch's batches are the same however training goes, before any plateau starts a stage."""
        stage = self.stage(epoch)
        if stage.runs_model or (epoch > stage.epoch and self.plateau_after(epoch) is not None):
            return False
        functions: list[Transform | SourceWeights] = []
        if "train" in self.splits and self.latest(epoch):
            functions += stage.transforms
        if epoch:
            functions += [transform for entry in stage.batch_transforms for transform in entry.rotation]
        for earlier in range(1, epoch + 1):  # where a source stands depends on all the weights and sizes so far
            if weights := self.stage(earlier).source_weights:
                functions.append(weights)
            if (number := self.plateau_after(earlier)) is not None and earlier > self.stage(earlier).epoch:
                waiting = self.stages[number]
                if waiting.data or waiting.source_weights:
                    return False
        return not any(name in FROM_TRAINING for function in functions for name in function.asks)
