"""The settings of training, as plain values, so that they are checked before Lightning is imported."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from runner.console import notice
from runner.errors import Between, Count, Share, UsageError, nearest, require
from runner.runs.directions import USUAL_DIRECTIONS, Direction

NotNegative = Annotated[float, Between(0)]

# trainer.max_epochs=auto is the root of this over the rows: 2 epochs for 30,000 rows, 4 for 3,000, 13 for 300.
_AUTO_ROWS, _AUTO_EPOCHS = 50_000, (2, 40)
_MOST_EPOCHS_FOR_STEPS = 20  # more passes over a small table only learn it by heart
_USUAL_BATCH_SIZE = 32  # stands in where padding.batch_tokens sizes the batches


@dataclass(kw_only=True)
class TrainerSettings:
    """Each name means what it means in Lightning's Trainer, but `auto_steps`, `max_tokens` and `compile` are ours."""

    max_epochs: Annotated[int, Between(0)] | Literal["auto"] = "auto"
    auto_steps: Count | None = None
    max_steps: Annotated[int, Between(-1)] | None = None
    max_tokens: Count | None = None
    max_time: str | None = None
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    devices: Count | Literal["auto"] = 1
    num_nodes: Count = 1
    precision: Literal["auto", 32, "32", "32-true", "bf16-mixed", "16-mixed"] = "auto"
    strategy: str | dict[str, Any] = "auto"
    accumulate_grad_batches: Count = 1
    gradient_clip_val: NotNegative | None = 1.0
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    check_val_every_n_epoch: Count = 1
    val_check_interval: Count | Share | None = None
    log_every_n_steps: Count = 50
    deterministic: bool | Literal["warn"] = False
    detect_anomaly: bool = False
    enable_progress_bar: bool = True
    profiler: Literal["simple", "advanced", "pytorch"] | None = None
    compile: bool = False
    shortcuts: bool = True
    fast_dev_run: bool | Count = False
    overfit_batches: Annotated[int, Between(0)] = 0
    planned_ranks: int | None = field(default=None, init=False)  # those that a resumed run began with

    def __post_init__(self) -> None:
        require(self.max_steps != 0, "trainer.max_steps=0: to test without training, set trainer.max_epochs=0.")
        self.max_steps = None if self.max_steps == -1 else self.max_steps
        if self.fast_dev_run:
            require(
                self.max_steps in (None, int(self.fast_dev_run)) and self.max_epochs != 0,
                "trainer.fast_dev_run sets the number of steps. Leave out trainer.max_steps and trainer.max_epochs=0.",
            )
            self.max_steps = int(self.fast_dev_run)
        require(
            isinstance(self.strategy, dict) or self.strategy in ("auto", "ddp", "fsdp"),
            f"trainer.strategy={self.strategy} is not supported. Use trainer.strategy=ddp or fsdp, or name a class "
            "with trainer.strategy={_target_:my_module.MyStrategy}.",
        )
        if self.strategy == "fsdp":
            require(
                self.precision != "16-mixed",
                "trainer.precision=16-mixed cannot apply under trainer.strategy=fsdp: Lightning has no loss scaler for "
                "sharded gradients. Set trainer.precision=auto.",
            )
            require(
                not self.compile,
                "trainer.compile cannot apply under trainer.strategy=fsdp, which gathers weights between the blocks of "
                "the model. Set trainer.compile=false.",
            )
        interval = self.val_check_interval
        require(interval != 0, "trainer.val_check_interval must be above 0.")
        require(
            not isinstance(interval, int) or interval % self.accumulate_grad_batches == 0,
            "trainer.val_check_interval counts batches, and must be a multiple of trainer.accumulate_grad_batches.",
        )
        require(
            self.gradient_clip_val or self.gradient_clip_algorithm == "norm",
            "trainer.gradient_clip_algorithm cannot apply without a trainer.gradient_clip_val.",
        )
        self.max_seconds = None
        if self.max_time is not None:
            parts = self.max_time.split(":")
            require(len(parts) == 4 and all(map(str.isdigit, parts)), "trainer.max_time is written DD:HH:MM:SS.")
            self.max_seconds = sum(int(part) * unit for part, unit in zip(parts, (86_400, 3600, 60, 1), strict=True))

    def gpus_seen(self) -> int:
        import torch

        return 0 if self.accelerator in ("cpu", "mps") else torch.cuda.device_count()

    @property
    def ranks_a_node(self) -> int:
        return self.gpus_seen() or 1 if self.devices == "auto" else self.devices

    @property
    def ranks(self) -> int:
        return self.ranks_a_node * self.num_nodes

    @property
    def batches_a_step(self) -> int:
        """As they are planned, which no resume changes."""
        return (self.planned_ranks or self.ranks) * self.accumulate_grad_batches

    @property
    def batches_a_rank(self) -> int:
        """In one step. It is `accumulate_grad_batches`, unless the run has resumed on another number of ranks."""
        return math.ceil(self.batches_a_step / self.ranks)

    def epochs(self, epoch_rows: int, classes: int = 2, batch_size: int | None = None, labels_a_row: int = 1) -> int:
        """Settle `auto`: by the rows, or longer if it takes more to make `auto_steps` steps for each bit of a label."""
        if self.max_epochs != "auto":
            return self.max_epochs
        by_rows = min(max(round(math.sqrt(_AUTO_ROWS / (epoch_rows * labels_a_row))), _AUTO_EPOCHS[0]), _AUTO_EPOCHS[1])
        steps = (self.auto_steps or 0) * math.log2(max(classes, 2))
        steps_an_epoch = math.ceil(epoch_rows / ((batch_size or _USUAL_BATCH_SIZE) * self.batches_a_step))
        return max(by_rows, min(math.ceil(steps / steps_an_epoch), _MOST_EPOCHS_FOR_STEPS))


@dataclass(kw_only=True)
class Monitor:
    """The score that decides which validation is the best, and when to stop early."""

    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    patience: Count | None = None
    min_rows: Annotated[int, Between(0)] | Literal["auto"] = 0
    noise: float = field(default=0.0, init=False)  # how far the kept weights may score below the best

    def settled(self, default: str, known: list[str], directions: Mapping[str, Direction]) -> "Monitor":
        """Return the monitor with its metric as a key of results.json, and with its direction."""
        metric = (self.metric or default).removeprefix("val/")
        require(not metric.startswith("test/"), "monitor.metric cannot be a test score: choosing by it would spoil it.")
        if metric not in known:
            raise UsageError(
                f"monitor.metric: there is no val/{metric}. {nearest(f'val/{metric}', [f'val/{k}' for k in known])}"
            )
        if self.mode and self.mode != (_direction(metric, directions) or self.mode):
            notice(f"Warning: monitor.mode={self.mode} keeps the checkpoint with the worst val/{metric}.")
        return replace(self, metric=f"val/{metric}", mode=self.mode_of(metric, directions))

    def mode_of(self, metric: str, directions: Mapping[str, Direction]) -> Direction:
        mode = self.mode or _direction(metric, directions)
        if mode is None:
            raise UsageError(f"Say whether more {metric} is better, with monitor.mode=max or monitor.mode=min.")
        return mode

    def merit(self, scores: Mapping[str, Any]) -> tuple[float, float]:
        """Rank a validation, higher being better. Ties, as at a metric's ceiling, go to the lower loss."""
        value, loss = scores.get(str(self.metric)), scores.get("val/loss")
        signed = -math.inf if value is None or value != value else value if self.mode == "max" else -value
        return signed, -math.inf if loss is None or loss != loss else -loss


def _direction(metric: str, stated: Mapping[str, Direction]) -> Direction | None:
    name = metric.partition("/")[0]  # auc/threat goes by auc
    return stated.get(name) or USUAL_DIRECTIONS.get(name)


@dataclass(kw_only=True)
class Checkpointing:
    every_n_steps: Count | None = None
    every_n_minutes: NotNegative | None = 10
    keep: Annotated[int, Between(0, 3)] | Literal["auto"] = "auto"

    def count(self, finished: bool) -> int:
        """The checkpoint before the last is only there in case a kill damages the last."""
        return (2 if finished else 3) if self.keep == "auto" else self.keep


def refuse_other_lightning(target: Any, key: str) -> None:
    """Refuse a class, or a `_target_`'s dotted name, that comes from the package `lightning`.

    Lightning comes as two packages, which do not accept each other's classes. Telling them apart imports neither.
    """
    if isinstance(target, type):
        name, paths = target.__name__, [parent.__module__ for parent in target.__mro__]
    else:
        name, paths = str(target), [str(target)]
    require(
        not any(path.startswith("lightning.") for path in paths),
        f"{key}: {name} is built on lightning.pytorch, and runner uses pytorch_lightning. Change `lightning.pytorch` "
        "to `pytorch_lightning` in the import or the _target_, as in `import pytorch_lightning as L`.",
    )


def require_lightning_object(value: Any, base: type, key: str) -> None:
    """Refuse an object that is not a `base`."""
    name = type(value).__name__
    refuse_other_lightning(type(value), key)
    require(isinstance(value, base), f"{key} must be an instance of pytorch_lightning's {base.__name__}, not a {name}.")
