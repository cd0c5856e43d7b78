"""A run's folder. docs/runs.md describes each file."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from runner.errors import UsageError
from runner.runs import migrate
from runner.runs.atomic import remove_drafts, write_text
from runner.runs.yaml_aliases import refuse_alias_nest

SWEEP_FILE = "sweep.json"
SEARCH_FILE = "search.json"
BEST_CONFIG = "best.yaml"
SNAPSHOT_FILE = "conf_snapshot.json"
OUT_OF_FOLD = "out_of_fold"
MODEL_WEIGHTS = "model.safetensors"
MODEL_FACTS = "model.json"
ENCODING_FILE = "encoding.json"
AXIS = "progress/epoch"

_WRITTEN_AT_THE_START = ("checkpoints/encoding", SNAPSHOT_FILE, "results.json")  # before config.yaml
_WRITTEN_IN_TRAINING = (
    *("model", "metrics.jsonl", "console.log", "predictions.csv", "worst.csv", "samples.csv", "scored.csv"),
    *("outputs.jsonl", "checkpoints/last.ckpt", "checkpoints/previous.ckpt", "checkpoints/best.ckpt"),
    *("classes.csv", "confusions.csv"),
    *("rows/seen", "rows/split.csv", "rows/val.csv", "rows/val.npz", "rows/test.csv", "rows/test.npz"),
    *("csv/metrics.csv", "csv/hparams.yaml", "tensorboard/hparams.yaml"),
)
WRITTEN_BY_A_SWEEP = (
    *(SWEEP_FILE, SNAPSHOT_FILE, "multirun.yaml", OUT_OF_FOLD),
    *(SEARCH_FILE, BEST_CONFIG, "optimization_results.yaml"),
)


def to_json(value: Any, indent: int | None = None) -> str:
    """Return valid JSON, in which NaN and infinities become null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_versioned(path: Path) -> dict[str, Any]:
    """Read a JSON object of ours that carries a `format` number."""
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        migrate.refuse_newer(stored, path, has_number=True)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a file that runner wrote, or is damaged: {error}") from None
    return stored


def read_yaml(path: Path) -> dict[str, Any]:
    """Read the config of a run or a model, in today's keys and names. Another program's config stays as it is."""
    stored = _read_as_stored(path)
    return migrate.config(stored) if "choice" in stored else stored


def _read_as_stored(path: Path) -> dict[str, Any]:
    try:
        refuse_alias_nest(text := path.read_text(encoding="utf-8"), path)
        stored = dict(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        if "choice" in stored:
            migrate.refuse_newer(stored, path)
        return stored
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise UsageError(f"{path} is not a config that runner wrote, or is damaged: {error}") from None


def write_yaml(path: Path, config: Mapping[str, Any]) -> None:
    write_text(path, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn {"padding": {"side": "left"}} into {"padding.side": "left"}. Lists stay whole."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def owner_of(file: Path) -> Path | None:
    """Return the run, sweep or model/ folder that has this file as one of its own, if there is one."""
    file = file.resolve()
    for folder in file.parents:
        own: tuple[str, ...] = ()
        if os.path.isfile(folder / SWEEP_FILE):
            own = WRITTEN_BY_A_SWEEP
        elif os.path.isfile(folder / MODEL_FACTS) and os.path.isfile(folder / MODEL_WEIGHTS):
            if file.is_file() and file.suffix != ".csv":  # a model holds no table, so that one is the user's
                return folder
        elif os.path.isfile(folder / "config.yaml") and os.path.isfile(folder / "results.json"):
            own = ("config.yaml", *_WRITTEN_AT_THE_START, *_WRITTEN_IN_TRAINING)
        if file.is_file() and any(file.is_relative_to(folder / name) for name in own if name != "model"):
            return folder
    return None


def _targets_read(config: Mapping[str, Any]) -> list[Any]:
    """Return what is equal for two jobs that find the same task and labels, although the data may have moved."""
    data = config["data"]
    keys = ("hub", "subset", "sources", "target", "task", "labels", "drop_labels")
    return [Path(data.get("path") or "").name, *map(data.get, keys)]


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config_file = self.path / "config.yaml"
        self.results_file = self.path / "results.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.predictions_file = self.path / "predictions.csv"
        self.last_checkpoint = self.path / "checkpoints" / "last.ckpt"
        self.previous_checkpoint = self.path / "checkpoints" / "previous.ckpt"
        self.encoding_dir = self.path / "checkpoints" / "encoding"
        self.best_checkpoint = self.path / "checkpoints" / "best.ckpt"
        self.checkpoints = [self.best_checkpoint, self.last_checkpoint, self.previous_checkpoint]  # by their worth
        self.model_dir = self.path / "model"
        self.rows_dir = self.path / "rows"
        self.record_dir = self.rows_dir / "seen"
        self.classes_file = self.path / "classes.csv"
        self.confusions_file = self.path / "confusions.csv"

    def row_metrics_file(self, split: str) -> Path:
        return self.rows_dir / f"{split}.npz"

    def exists(self) -> bool:
        return self.config_file.is_file()

    def in_the_way(self) -> list[str]:
        """List what a run would replace in this folder, which holds no run. What a failed start left does not count."""
        names = list(_WRITTEN_IN_TRAINING)
        if not (self.encoding_dir / ENCODING_FILE).is_file():
            names += [name for name in _WRITTEN_AT_THE_START if name != "results.json" or not self.failed_to_start()]
        return [name for name in names if os.path.lexists(self.path / name)]

    def failed_to_start(self) -> bool:
        """Tell whether results.json is the trace that a sweep leaves of a job that never had a config.yaml."""
        try:
            return self.results().keys() == {"format", "status", "error", "overrides"}
        except UsageError:
            return False

    def config(self) -> dict[str, Any]:
        return read_yaml(self.config_file)

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Write config.yaml. An old run whose snapshot comes with runner gets a copy, which its old config led to."""
        if self.exists() and (built_in := migrate.built_in_snapshot(_read_as_stored(self.config_file))):
            write_text(self.path / SNAPSHOT_FILE, built_in.read_text(encoding="utf-8"))
        write_yaml(self.config_file, config)

    def snapshot(self) -> Path | None:
        """Return the file with the conf/ that the run or sweep in this folder began with, if it holds either."""
        if (self.path / SWEEP_FILE).is_file():
            record = read_versioned(self.path / SWEEP_FILE)
        elif not self.exists() or "choice" not in (record := _read_as_stored(self.config_file)):
            return None
        candidates = [migrate.built_in_snapshot(record), self.path / SNAPSHOT_FILE]
        if (self.path.parent / SWEEP_FILE).is_file():  # a sweep keeps one for all its jobs
            candidates.append(RunFolder(self.path.parent).snapshot())
        return next((file for file in candidates if file and file.is_file()), None)

    def parent_to_fork(self, config: Mapping[str, Any]) -> "RunFolder | None":
        """Return the run that `fork_from` names, until the one in this folder has saved and needs it no more."""
        has_saved = any(path.exists() for path in (self.last_checkpoint, self.previous_checkpoint, self.model_dir))
        return RunFolder(config["fork_from"]) if config.get("fork_from") and not has_saved else None

    def as_begun(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the config from which to build the run in this folder, which may be a job that has not started.

        It differs from `config` only for a run that an earlier release began.
        """
        if parent := self.parent_to_fork(config):
            return parent.as_begun(config)
        sweep = RunFolder(self.path.parent) if (self.path.parent / SWEEP_FILE).is_file() else None
        if not (snapshot := self.snapshot() or (sweep and sweep.snapshot())):
            return dict(config)
        jobs = map(RunFolder, sorted(sweep.path.glob("[0-9]*"))) if sweep else ()
        encodings = (
            read_versioned(run.encoding_dir / ENCODING_FILE)
            for run in (self, *jobs)
            if (run.encoding_dir / ENCODING_FILE).is_file()
            and (run is self or (run.exists() and _targets_read(run.config()) == _targets_read(config)))
        )
        return {**config, "data": migrate.data_as_begun(config, read_versioned(snapshot), encodings)}

    def results(self) -> dict[str, Any]:
        """Empty for a run that was killed before it wrote any."""
        return read_versioned(self.results_file) if self.results_file.is_file() else {}

    def write_results(self, results: Mapping[str, Any]) -> None:
        """Write results.json. Only runner.launch.results calls this, and decides what is in it."""
        write_text(self.results_file, to_json(migrate.stamped(results), indent=2) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        """Return the logged points. A last line that a kill cut short is left out."""
        lines = self.metrics_file.read_bytes().split(b"\n")[:-1] if self.metrics_file.is_file() else []
        return [json.loads(line) for line in lines]

    @contextmanager
    def held(self, wait: bool = False) -> Iterator[None]:
        """Make the folder, and keep other processes out. The lock goes with the process, however that ends."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=wait)
        except Timeout:
            raise UsageError(f"Another process is using {self.path}. Let it end, or set hydra.run.dir.") from None
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}. Set hydra.run.dir.") from None
        try:
            remove_drafts(self.path)
            remove_drafts(self.last_checkpoint.parent)
            yield
        finally:
            lock.release()
