"""Where metrics go beside the run's folder, which is always the record.

These classes hold settings, which are checked before Lightning is imported. A run starts them on its first rank, and
its Trainer gets a Lightning logger from each.
"""

import functools
import math
import os
import shlex
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from runner.console import excerpt, notice
from runner.errors import Between, import_extra
from runner.runs.folder import AXIS

Position = Callable[[], dict[str, Any]]  # gives the run's current step and progress/epoch
LIGHTNING_STEP = "trainer/global_step"  # in the points that callbacks logged: the step that Lightning gave them


@dataclass(frozen=True)
class RunIdentity:
    run_id: str
    name: str
    variant: str  # the same for all runs that differ only in seed and fold
    folder: Path  # the run's
    group: str | None = None
    job_type: str = "train"
    sweep_folder: Path | None = None


@dataclass(kw_only=True)
class Logger:
    """Logs nothing, and is the base of the other loggers."""

    def start(self, identity: RunIdentity, config: Mapping[str, Any]) -> None: ...

    def log(self, point: Mapping[str, Any]) -> None: ...

    def log_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None: ...

    def log_model(self, folder: Path) -> None: ...

    def log_console(self, line: str) -> None: ...

    def resume(self, points: Sequence[Mapping[str, Any]]) -> None:
        """Take in the points of metrics.jsonl up to the checkpoint from which the run goes on."""

    def finish(self, summary: Mapping[str, Any], exit_code: int) -> None: ...

    def for_trainer(self, folder: Path, position: Position) -> list[Any]:
        """Return the Lightning loggers through which callbacks reach this one."""
        from runner.training.lightning_loggers import ForwardingLogger

        return [ForwardingLogger(lambda metrics, step: self.log({**metrics, **position()}), folder)]


@dataclass
class Loggers(Logger):
    """All the loggers of a run, as one."""

    members: list[Logger]

    def start(self, identity: RunIdentity, config: Mapping[str, Any]) -> None:
        for logger in self.members:
            logger.start(identity, config)

    def log(self, point: Mapping[str, Any]) -> None:
        for logger in self.members:
            logger.log(point)

    def log_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        for logger in self.members:
            logger.log_table(name, header, rows)

    def log_model(self, folder: Path) -> None:
        for logger in self.members:
            logger.log_model(folder)

    def log_console(self, line: str) -> None:
        for logger in self.members:
            logger.log_console(line)

    def resume(self, points: Sequence[Mapping[str, Any]]) -> None:
        for logger in self.members:
            logger.resume(points)

    def finish(self, summary: Mapping[str, Any], exit_code: int) -> None:
        with ExitStack() as stack:  # so that one logger's error leaves no other open
            for logger in self.members:
                stack.callback(logger.finish, summary, exit_code)

    def for_trainer(self, folder: Path, position: Position) -> list[Any]:
        return [made for logger in self.members for made in logger.for_trainer(folder, position)]


def _numbers(point: Mapping[str, Any]) -> dict[str, Any]:
    """Return the finite numbers, which are all that every Lightning logger takes."""
    return {key: value for key, value in point.items() if isinstance(value, int | float) and math.isfinite(value)}


class LightningLogger(Logger):
    """A logger of Lightning's, which is made when the run starts. It gets the config, the curves and the scores."""

    _made: Any = None

    def make(self, identity: RunIdentity) -> Any:
        raise NotImplementedError

    def start(self, identity: RunIdentity, config: Mapping[str, Any]) -> None:
        self._made = self.make(identity)
        with warnings.catch_warnings():  # CSVLogger deletes its earlier file, which `resume` writes again
            warnings.filterwarnings("ignore", "Experiment logs directory .* exists and is not empty")
            self._made.log_hyperparams(_plain({**config, "variant": identity.variant}))

    def log(self, point: Mapping[str, Any]) -> None:
        metrics = _numbers(point)
        step = metrics.pop("step")
        self._made.log_metrics(metrics, step=step)
        self._made.save()

    def resume(self, points: Sequence[Mapping[str, Any]]) -> None:
        from pytorch_lightning.loggers import CSVLogger

        if not isinstance(self._made, CSVLogger):  # the others add to what they hold
            return
        for point in points:
            metrics = _numbers(point)
            step = metrics.pop("step")
            if LIGHTNING_STEP in metrics:
                step = metrics.pop(LIGHTNING_STEP)
                del metrics[AXIS]
            self._made.log_metrics(metrics, step=step)
        self._made.save()

    def finish(self, summary: Mapping[str, Any], exit_code: int) -> None:
        from pytorch_lightning.loggers import WandbLogger

        made, self._made = self._made, None
        if made is None:
            return
        if not exit_code:
            scores = {key: value for key, value in summary.items() if key.startswith(("test/", "best/"))}
            # Under their own names, the best checkpoint's scores would look like the last point of their curves.
            scores |= {f"best/{key}": value for key, value in summary.items() if key.startswith("val/")}
            made.log_metrics(_numbers(scores), step=summary["progress/steps"])
        made.save()
        made.finalize("failed" if exit_code else "success")
        if isinstance(made, WandbLogger):  # it leaves its run open, and a sweep's next job would log into that
            made.experiment.finish(exit_code=exit_code)

    def for_trainer(self, folder: Path, position: Position) -> list[Any]:
        return [self._made]


def _plain(value: Any) -> Any:
    """Return a frozen config as the plain dicts and lists that loggers write as YAML."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    return [_plain(inner) for inner in value] if isinstance(value, list | tuple) else value


@dataclass(kw_only=True)
class AnyLightningLogger(LightningLogger):
    """What a `_target_` of the user's names."""

    key: str
    target: Callable[..., Any]
    arguments: dict[str, Any]
    in_run_folder: bool  # it takes a save_dir, and was given none

    def make(self, identity: RunIdentity) -> Any:
        from pytorch_lightning import loggers

        from runner.training.callbacks import require_lightning_object

        defaults: dict[str, Any] = {"save_dir": str(identity.folder)} if self.in_run_folder else {}
        if self.target is loggers.WandbLogger:  # the id lets a resumed run go on in the same W&B run
            defaults |= {"id": identity.run_id, "name": identity.name, "group": identity.group}
        unset = {name: value for name, value in defaults.items() if self.arguments.get(name) is None}
        made = self.target(**self.arguments | unset)
        require_lightning_object(made, loggers.Logger, self.key)
        return made


@dataclass(kw_only=True)
class _FileLogger(LightningLogger):
    save_dir: str | None = None

    def place(self, identity: RunIdentity, name: str) -> dict[str, Any]:
        """Return the arguments that give each run a folder of its own, and the same one when it is resumed."""
        if self.save_dir is None:
            return {"save_dir": identity.folder, "name": name, "version": ""}
        return {"save_dir": Path(self.save_dir).expanduser(), "name": "", "version": identity.run_id}


class Csv(_FileLogger):
    def make(self, identity: RunIdentity) -> Any:
        from pytorch_lightning.loggers import CSVLogger

        return CSVLogger(**self.place(identity, "csv"))


@dataclass(kw_only=True)
class TensorBoard(_FileLogger):
    def __post_init__(self) -> None:
        import_extra("tensorboard", "tensorboard")

    def make(self, identity: RunIdentity) -> Any:
        from pytorch_lightning.loggers import TensorBoardLogger

        return TensorBoardLogger(**self.place(identity, "tensorboard"))


@dataclass(kw_only=True)
class Wandb(Logger):
    project: str = "runner"
    entity: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    mode: Literal["auto", "online", "offline"] = "auto"
    dir: str | None = None
    save_model: bool = False
    connect_timeout_s: Annotated[float, Between(1)] = 20
    upload_timeout_s: Annotated[float, Between(1)] = 60

    def __post_init__(self) -> None:
        self._run: Any = None
        self._warned = False

    @contextmanager
    def _never_fatal(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warned, self._warned = self._warned, True  # set first, since the notice comes back here as a console line
            if not warned:
                cause = f"{type(error).__name__}: {excerpt(error, 300)}"
                notice(f"W&B failed ({cause}). The run is not affected, and metrics.jsonl has every point.")

    @contextmanager
    def _staged_with_the_run(self) -> Iterator[None]:
        """W&B would keep tables and models in this machine's home, where a sync from another one cannot find them."""
        if "WANDB_DATA_DIR" in os.environ:
            yield
            return
        os.environ["WANDB_DATA_DIR"] = str(Path(self._run.dir).parent)
        try:
            yield
        finally:
            del os.environ["WANDB_DATA_DIR"]

    def start(self, identity: RunIdentity, config: Mapping[str, Any]) -> None:
        with self._never_fatal():
            import wandb

            home = identity.sweep_folder or identity.folder  # `wandb leet` does not look into subfolders
            folder = Path(self.dir or os.environ.get("WANDB_DIR") or home).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            wandb.setup(wandb.Settings(silent=True))
            mode = os.environ.get("WANDB_MODE", "auto") if self.mode == "auto" else self.mode
            if mode in ("auto", "online"):
                mode = "online" if wandb.login(prompt=False, verify=False) else "offline"

            def begin(mode: Any) -> Any:
                settings = wandb.Settings(
                    silent=True, console="off", disable_git=True, init_timeout=self.connect_timeout_s,
                    finish_timeout=self.upload_timeout_s, finish_timeout_raises=True,
                )  # fmt: skip
                # Without `resume`, `wandb sync` would send an offline run's second part over its first.
                return wandb.init(
                    project=self.project, entity=self.entity, tags=self.tags, group=self.group or identity.group,
                    id=identity.run_id, name=identity.name, job_type=identity.job_type, dir=folder, mode=mode,
                    config={**config, "variant": identity.variant}, resume="allow",
                    reinit="create_new", settings=settings,
                )  # fmt: skip

            try:
                self._run = begin(mode)
            except wandb.Error as error:
                if mode != "online":
                    raise
                notice(f"W&B cannot be reached, or refuses the run ({excerpt(error, 200)})")
                wandb.teardown()
                self._run = begin(mode := "offline")
            self._run.define_metric(AXIS)
            self._run.define_metric("*", step_metric=AXIS)
            if mode == "offline":
                _say_how_to_sync(Path(self._run.dir).parents[1])
            elif mode == "online":
                notice(f"W&B: {self._run.url}")

    def log(self, point: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._never_fatal():
                self._run.log({key: value for key, value in point.items() if not isinstance(value, list | None)})

    def log_console(self, line: str) -> None:
        if self._run is not None:
            with self._never_fatal():
                self._run.write_logs(line)

    def for_trainer(self, folder: Path, position: Position) -> list[Any]:
        from runner.training.lightning_loggers import WandbRunLogger

        return [WandbRunLogger(lambda metrics, step: self.log({**metrics, **position()}), folder, self._run)]

    def log_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        if self._run is not None:
            with self._never_fatal(), self._staged_with_the_run():
                import wandb

                self._run.log(
                    {name: wandb.Table(columns=list(header), data=[list(row) for row in rows], allow_mixed_types=True)}
                )

    def log_model(self, folder: Path) -> None:
        if self._run is not None and self.save_model:
            with self._never_fatal(), self._staged_with_the_run():
                self._run.log_artifact(str(folder), name=f"model-{self._run.id}", type="model")

    def finish(self, summary: Mapping[str, Any], exit_code: int) -> None:
        """Always called, or a sweep's next job would find this run still open."""
        run, self._run = self._run, None
        if run is not None:
            with self._never_fatal():
                run.summary.update(dict(summary))
            with self._never_fatal():
                folder = Path(run.dir).parent
                try:
                    run.finish(exit_code=exit_code)
                except TimeoutError:
                    notice(
                        f"W&B did not take all of the run within logger.upload_timeout_s={self.upload_timeout_s:g}. "
                        f"To upload the rest: wandb sync {shlex.quote(str(folder))}"
                    )
        if self._warned:  # W&B's service may have died, and a sweep's next job needs a new one
            with self._never_fatal():
                import wandb

                wandb.teardown()


@functools.cache  # once for all the jobs of a sweep
def _say_how_to_sync(folder: Path) -> None:
    notice(f"W&B is offline. To upload: wandb login && wandb sync {shlex.quote(str(folder))}/offline-run-*")
