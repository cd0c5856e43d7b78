"""Finds the runs under some folders, and reads their settings and results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.analysis.settings import key_of, settings_of
from runner.console import excerpt
from runner.errors import UsageError
from runner.runs.folder import SEARCH_FILE, SWEEP_FILE, RunFolder, read_versioned
from runner.runs.same_run import REPEAT_KEYS

_DEEPEST = 4  # Enough for outputs/study/date/sweep/job; a home folder given by mistake still ends soon.


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    settings: dict[str, str]
    repeat: tuple[str | None, ...]  # The values of REPEAT_KEYS.
    options: frozenset[str]  # The settings that are a group's option.
    overridden: frozenset[str]
    results: dict[str, Any]

    def number(self, key: str | None) -> float | None:
        return as_number(self.results.get(key or ""))

    @property
    def split(self) -> tuple[str | None, ...]:
        """The fold and the split seed."""
        return self.repeat[1:]

    def as_typed(self, key: str) -> str | None:
        """Return the value that the command line gave a key, before it was resolved or made an absolute path."""
        lines = [str(line) for line in self.results.get("overrides") or [] if key_of(str(line)) == key]
        return lines[-1].partition("=")[2].strip("'\"") if lines else None

    @property
    def on_sample(self) -> bool:
        return self.results.get("data/origin") == "sample"

    @property
    def data(self) -> tuple[str, bool]:
        """Equal for runs that read the same data."""
        return str(self.results.get("data/digest")), self.on_sample

    def scored_on(self, metric: str) -> str | None:
        """Return what is equal for runs whose metric is of the same rows and texts. None for one of no split."""
        split, _, name = metric.partition("/")
        digest = self.results.get(f"data/{split}_digest")
        if digest is None:
            return None
        changing = ["data.normalize."] if name in ("loss", "perplexity") else ["data.normalize.", "generate.rows"]
        if split == "val" and self._redraws_validation:
            changing += ["refresh.transforms", "refresh.stages", "refresh.every_n_epochs"]
        return str([digest, *sorted(item for item in self.settings.items() if item[0].startswith(tuple(changing)))])

    @property
    def _redraws_validation(self) -> bool:
        transforms, stages = (self.settings.get(f"refresh.{key}", "[]") for key in ("transforms", "stages"))
        return "val" in self.settings.get("refresh.splits", "") and (transforms != "[]" or "transforms:" in stages)

    def left_out(self, status: str, detail: str = "") -> "LeftOut":
        return LeftOut(str(self.path), status, excerpt(self.results.get("name") or ""), detail)


@dataclass(frozen=True)
class LeftOut:
    path: str
    status: str
    name: str
    detail: str = ""


def as_number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and math.isfinite(value) else None


def read_runs(folders: Sequence[Path]) -> tuple[list[Run], list[LeftOut]]:
    """Return the finished runs, and the others. A folder that is reached twice is read once."""
    found: dict[Path, Run | LeftOut] = {}
    for folder in (Path(path).expanduser() for path in folders):
        try:
            if not folder.is_dir():
                raise UsageError(f"{folder} is not a folder. Give a run, a sweep, or a folder that holds them.")
            inside = list(_search(folder, _DEEPEST))
        except OSError as error:
            raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
        if not inside:
            raise UsageError(f"{folder} holds no run. A run's folder has config.yaml and results.json.")
        for run in inside:
            found.setdefault(Path(run.path).resolve(), run)
    finished = [run for run in found.values() if isinstance(run, Run)]
    return finished, [run for run in found.values() if isinstance(run, LeftOut)]


def _search(path: Path, depth: int) -> Iterator[Run | LeftOut]:
    folder = RunFolder(path)
    if folder.exists():
        config = folder.config()
        if folder.results_file.is_file() or "choice" in config:  # Other programs write a config.yaml too.
            yield _read(path, config, folder.results())
            return
    if depth:
        # Shorter names first, so that job 10 follows job 9.
        for child in sorted(path.iterdir(), key=lambda child: (len(child.name), child.name)):
            if child.is_dir() and child.name != "wandb" and not child.name.startswith("."):
                yield from map(_unless_chosen, _search(child, depth - 1))
    if (path / SWEEP_FILE).is_file():
        for number, overrides in enumerate(read_versioned(path / SWEEP_FILE).get("jobs") or []):
            if not RunFolder(job := path / str(number)).exists():
                yield LeftOut(str(job), "not started", excerpt(" ".join(map(str, overrides))))


def _unless_chosen(run: Run | LeftOut) -> Run | LeftOut:
    """Leave out the finished trials of a search that has confirming runs, since their scores were chosen as good."""
    if isinstance(run, Run) and (file := run.path.parent / SEARCH_FILE).is_file():
        confirmed = read_versioned(file).get("confirmed")
        if confirmed and run.path.name not in confirmed["runs"]:
            return run.left_out("finalist", "the search chose it, so only the runs on new seeds count")
    return run


def _read(path: Path, config: dict[str, Any], results: dict[str, Any]) -> Run | LeftOut:
    settings = settings_of(config)
    repeat = tuple(settings.pop(key, None) for key in REPEAT_KEYS)
    overridden = frozenset(key_of(str(line)) for line in results.get("overrides") or [])
    run = Run(path, settings, repeat, frozenset(config.get("choice") or ()), overridden, results)
    status = results.get("status", "running")
    if status == "finished":
        return run
    if status == "pruned":
        return run.left_out(status, f"the search stopped it at {results.get('search/share', 0):.0%} of its run")
    if status == "running":
        return run.left_out("unfinished", "still running, or killed")
    return run.left_out(excerpt(status), excerpt(results.get("error") or "", 160))
