"""What holds in which epoch: the stage's settings, and which draw of the transforms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from runner.data.padding import Padding
from runner.data.transforms.apply import Transform
from runner.data.transforms.batches import BatchTransform
from runner.errors import require


@dataclass(frozen=True)
class Stage:
    """All that can change during a run, from `epoch` on. A negative epoch counts from the end."""

    epoch: int
    padding: Padding
    every_n_epochs: int = 0  # 0: drawn once
    transforms: Sequence[Transform] = ()
    batch_transforms: Sequence[BatchTransform] = ()
    data: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Refresh:
    stages: Sequence[Stage]  # the run's own settings at epoch 0, then refresh.stages
    splits: Sequence[str] = ("train",)
    workers: int = 0

    def within(self, epochs: int) -> "Refresh":
        """With every stage's epoch counted from the start, and checked to come within the run."""
        stages = [
            replace(stage, epoch=stage.epoch + epochs if stage.epoch < 0 else stage.epoch) for stage in self.stages
        ]
        for number, (given, stage) in enumerate(zip(self.stages[1:], stages[1:], strict=True)):
            require(
                0 <= stage.epoch < epochs,
                f"refresh.stages.{number} starts at epoch {given.epoch}, and the run has epochs 0 to {epochs - 1}. "
                "Raise trainer.max_epochs, or move the stage.",
            )
            require(
                number == 0 or stage.epoch > stages[number].epoch,
                f"refresh.stages.{number} does not start after the stage before it. List stages in the order "
                "of epochs.",
            )
        return replace(self, stages=stages)

    def stage(self, epoch: int) -> Stage:
        return next(stage for stage in reversed(self.stages) if stage.epoch <= epoch)

    def draw(self, epoch: int) -> int:
        """The epoch of the latest refresh. It is worked out and not counted, so a resumed run keeps the phase."""
        every = self.stage(epoch).every_n_epochs
        return epoch - epoch % every if every else 0

    def refreshes_at(self, epoch: int) -> bool:
        """Do this epoch's items differ from those of the one before?"""
        now, before = list(self.stage(epoch).transforms), list(self.stage(epoch - 1).transforms) if epoch else []
        return now != before or bool(now and self.draw(epoch) != self.draw(epoch - 1))
