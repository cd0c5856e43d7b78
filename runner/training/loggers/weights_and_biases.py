"""The W&B logger. A failure of W&B never stops a run."""

import functools
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from runner.console import excerpt, notice
from runner.errors import Between
from runner.runs.folder import AXIS
from runner.training.loggers.base import Logger, RunIdentity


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

    def log_config(self, more: Any) -> None:
        if self._run is not None:
            with self._never_fatal():
                self._run.config.update(more, allow_val_change=True)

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
        """Close the W&B run. This is always called, or a sweep's next job would find the run still open."""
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
