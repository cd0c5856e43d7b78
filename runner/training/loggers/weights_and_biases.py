"""The W&B logger. A failure of W&B never stops a run."""

import functools
import os
import shlex
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from runner.analysis.settings import without_folders
from runner.console import excerpt, notice
from runner.errors import Between
from runner.runs.folder import AXIS
from runner.training.loggers.base import Logger, RunIdentity
from runner.training.loggers.private import METADATA, without_text

_SCORES = ("val/", "test/", "start/")
_SLOWEST_UPLOAD = 500_000  # bytes a second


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

    @property
    def native(self) -> Any:
        return self._run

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
            mode = os.environ.get("WANDB_MODE", "auto") if self.mode == "auto" else self.mode
            if wandb.run is None:
                wandb.setup(wandb.Settings(silent=True))
            if mode in ("auto", "online"):
                # While the user has a run of their own open, `login` says no whatever the credentials.
                own = wandb.run
                is_online = not (own.offline or own.disabled) if own else wandb.login(prompt=False, verify=False)
                mode = "online" if is_online else "offline"
            tags = [*self.tags, *(tag.strip() for tag in os.environ.get("WANDB_TAGS", "").split(",") if tag.strip())]

            def begin(mode: Any, run_id: str = identity.run_id) -> Any:
                # W&B's own metadata are the absolute paths of the program, its arguments and the working folder.
                settings = wandb.Settings(
                    silent=True, console="off", disable_git=True, x_disable_meta=True,
                    init_timeout=self.connect_timeout_s, finish_timeout=self.upload_timeout_s,
                    finish_timeout_raises=True,
                )  # fmt: skip
                # Without `resume`, `wandb sync` would send an offline run's second part over its first.
                return wandb.init(
                    project=self.project, entity=self.entity, tags=list(dict.fromkeys(tags)), id=run_id,
                    group=self.group or identity.group, name=identity.name, job_type=identity.job_type, dir=folder,
                    mode=mode, config=_without_paths({**config, "variant": identity.variant}), resume="allow",
                    reinit="create_new", settings=settings,
                )  # fmt: skip

            try:
                self._run = begin(mode)
            except wandb.Error as error:
                if mode != "online":
                    raise
                notice(f"W&B cannot be reached, or refuses the run ({excerpt(error, 200)})")
                # The attempt keeps its id in use for as long as the service lives.
                self._run = begin(mode := "offline", identity.run_id + ("" if _end_service() else "-offline"))
            self._run.define_metric(AXIS)
            self._run.define_metric("*", step_metric=AXIS)
            if mode == "offline":
                _say_how_to_sync(Path(self._run.dir).parents[1])
            elif mode == "online":
                notice(f"W&B: {self._run.url}")
            if self.save_model and not self.upload_text and identity.job_type == "train":
                notice(
                    "logger.save_model uploads the weights alone, since the model's vocabulary is text of the data. "
                    "For a model that can be loaded from W&B, add logger.upload_text=true."
                )

    def log(self, point: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._never_fatal():
                self._run.log({key: value for key, value in without_text(point).items() if value is not None})

    def log_console(self, line: str) -> None:
        if self._run is not None:
            with self._never_fatal():
                self._run.write_logs(without_folders(line))

    def log_config(self, more: Any) -> None:
        if self._run is not None:
            with self._never_fatal():
                self._run.config.update(more, allow_val_change=True)

    def log_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        if self._run is not None:
            with self._never_fatal(), self._staged_with_the_run():
                import wandb

                self._run.log({name: wandb.Table(list(header), list(map(list, rows)), allow_mixed_types=True)})

    def log_model(self, files: Sequence[Path], folder: Path) -> None:
        if self._run is not None and self.save_model:
            with self._never_fatal(), self._staged_with_the_run():
                import wandb

                artifact = wandb.Artifact(f"model-{self._run.id}", type="model")
                for file in files:
                    artifact.add_file(str(file), file.relative_to(folder).as_posix())
                self._run.log_artifact(artifact)
                if not (self._run.offline or self._run.disabled):
                    size = sum(file.stat().st_size for file in files)
                    with suppress(wandb.Error):  # the run's end says what is left to upload
                        artifact.wait(timeout=round(self.upload_timeout_s + size / _SLOWEST_UPLOAD))

    def finish(self, summary: Mapping[str, Any], exit_code: int) -> None:
        """Close the W&B run. This is always called, or a sweep's next job would find the run still open."""
        run, self._run = self._run, None
        if run is not None:
            with self._never_fatal():
                _describe(run, _without_paths(summary))
                if exit_code > 128 and exit_code != 128 + signal.SIGINT:  # or it would be shown as failed
                    run.mark_preempting()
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
                _end_service(run)


def _describe(run: Any, results: dict[str, Any]) -> None:
    """Put the scores first in the summary, how the run was made in its config, and its parent in its notes."""
    metadata = {key: results.pop(key) for key in list(results) if key.partition("/")[0] in METADATA}
    run.summary.update(dict(sorted(results.items(), key=lambda item: not item[0].startswith(_SCORES))))
    if metadata:
        run.config.update({"metadata": metadata}, allow_val_change=True)
    if parent := metadata.get("parent/run_id"):
        # An offline run has no address yet, and a run's page is beside its parent's.
        address = f"{run.url.rpartition('/')[0]}/{parent}" if not run.offline and run.url else parent
        run.notes = f"Starts from [{metadata.get('parent/name')}]({address}). {run.notes or ''}".strip()


def _without_paths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_paths(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_without_paths(inner) for inner in value]
    return without_folders(value) if isinstance(value, str) else value


def _end_service(ours: Any = None) -> bool:
    """End W&B's service, unless a run of the user's own would end with it. `ours` stays open if the service died."""
    import wandb

    if is_idle := wandb.setup().most_recent_active_run in (None, ours):
        wandb.teardown()
    return is_idle


@functools.cache  # once for all the jobs of a sweep
def _say_how_to_sync(folder: Path) -> None:
    notice(f"W&B is offline. To upload: wandb login && wandb sync {shlex.quote(str(folder))}/offline-run-*")
