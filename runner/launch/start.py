"""Deciding whether a run starts anew, goes on from an earlier one with the same settings and data, or is finished."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.console import notice
from runner.data.corpus import Corpus
from runner.errors import UsageError, require
from runner.launch.hardware import with_latest_hardware
from runner.launch.open_data import OpenData
from runner.launch.spec import RunSpec
from runner.runs.folder import SWEEP_FILE, RunFolder
from runner.runs.own_code import tell_of_edits
from runner.runs.same_run import HARDWARE, changed_keys, ranks_of, refuse_changes

# Digests beside data/digest, which two runs that are compared need not share.
_CONTENTS = {"data/clips_digest": "a clip holds other sound", "data/exclude_digest": "data.exclude lists other rows"}


@dataclass(frozen=True)
class Launch:
    """What all the runs of one command share. It is pickled for ranks and for a launcher's processes."""

    command: str  # how the user asked for it, which is only recorded
    sweep_folder: Path | None = None
    swept: list[str] = field(default_factory=list)
    data: OpenData = field(default_factory=OpenData)
    callbacks: tuple[Any, ...] = ()  # Lightning callbacks from Python, which run after those of the config
    commits: dict[str, str] = field(default_factory=dict)  # of the hub, so that all jobs of a sweep have the same
    prepared_in_s: float | None = None  # by the process that started this rank
    pause_at: float | None = None  # the share of its length at which a search's trial is scored and left as pruned


@dataclass(frozen=True)
class Start:
    """What the first rank finds in the run's folder and data, and hands to the other ranks."""

    folder: Path
    origin: str
    earlier: dict[str, Any]  # the results of the run that this launch goes on with
    fitted: Path | None  # its saved encoding
    begun: dict[str, Any] | None  # and its config
    parent: RunFolder | None  # of a fork that has not saved yet

    @property
    def finished(self) -> bool:
        return self.earlier.get("status") == "finished"


def settle_start(spec: RunSpec, launch: Launch) -> Start:
    """Open the data, and compare it and the settings with those of the run that the folder holds, if any."""
    folder = RunFolder(spec.composed.folder)
    require(not (folder.path / SWEEP_FILE).exists(), f"{folder.path} holds a sweep. Set another hydra.run.dir.")
    earlier = _earlier_results(folder, spec.config, launch)
    spec = spec.with_origin(launch.data.known_origin(spec.config))
    parent = folder.parent_to_fork(spec.config)
    # A fork is held to its parent's data, as a resumed run is to its own.
    source, known = (parent, parent.results()) if parent else (folder, earlier)
    if source.exists() and spec.config["data"].get("path") is None:
        spec = spec.with_origin(source.config()["data"].get("origin"))
    spec, corpus = launch.data.open(spec)
    require(
        known.get("data/digest", corpus.digest) == corpus.digest,
        f"The data has changed since the run in {source.path} began: data/digest was "
        f"{known.get('data/digest')}, and is "
        f"{corpus.digest} now. Put the earlier data back, point data.path at it, or use another hydra.run.dir. "
        f"If the files are the same, they are read otherwise now: go on under runner {known.get('version/runner')}.",
    )
    for key, value in corpus.split_facts.items():
        for name, what in _CONTENTS.items():
            require(
                not key.startswith(name) or known.get(key, value) == value,
                f"The data has changed since the run in {source.path} began: {what}. Put the earlier files back, "
                "or use another hydra.run.dir.",
            )
    tell_of_edits(known, spec.config)
    fitted = source.encoding_dir if source.exists() and source.encoding_dir.is_dir() else None
    start = Start(folder.path, corpus.origin, earlier, fitted, folder.config() if folder.exists() else None, parent)
    if start.finished:
        others = ", ".join(changed_keys(with_latest_hardware(folder.config(), earlier), spec.config))
        notice(f"The run in {folder.path} is finished, and is left as it is{others and f', with its own {others}'}.")
    return start


def refuse_other_splits(start: Start, corpus: Corpus) -> None:
    """Refuse to go on if the same data has been split otherwise, which could put held-out rows into training."""
    folder, known = (start.parent.path, start.parent.results()) if start.parent else (start.folder, start.earlier)
    facts = corpus.facts() if known else {}
    for key in ("data/train_rows", "data/val_digest", "data/test_digest"):
        require(
            known.get(key, facts.get(key)) == facts.get(key),
            f"The run in {folder} would go on with other splits than it began with: {key} was "
            f"{known.get(key)}, and is {facts.get(key)} now. Give it the files that it began with, under "
            f"runner {known.get('version/runner')}, or use another hydra.run.dir.",
        )


def refuse_foreign_files(folder: RunFolder, key: str) -> None:
    """Refuse a folder in which a run would replace files that no run wrote. `key` is the setting that placed it."""
    if folder.exists():
        is_run = "choice" in folder.config()
        require(is_run, f"{folder.path} holds a config.yaml that is not a run's. Set another {key}.")
    elif taken := ", ".join(folder.in_the_way()):
        raise UsageError(f"{folder.path} is no run, and holds {taken}, which a run replaces. Set another {key}.")


def _earlier_results(folder: RunFolder, config: dict[str, Any], launch: Launch) -> dict[str, Any]:
    refuse_foreign_files(folder, "hydra.run.dir")
    if not folder.exists():
        return {}
    saved, results = folder.config(), folder.results()
    if results.get("status") != "finished":
        with folder.held():  # refuses at once if the run is still going
            pass
    elif not launch.sweep_folder and changed_keys(saved, config):  # its scores must not pass for another precision's
        refuse_changes(with_latest_hardware(saved, results), config, folder, but=["choice.trainer"])
    refuse_other_run(saved, config, folder, launch.swept)
    return results


def refuse_other_run(
    saved: dict[str, Any], config: dict[str, Any], folder: RunFolder, swept: Collection[str] = ()
) -> None:
    """Refuse any change but that of the hardware. A key that is `swept` tells jobs apart, so it has to stay too."""
    free = {"choice.trainer", *(f"trainer.{key}" for key in HARDWARE)}
    if len({ranks_of(side) * side["trainer"]["accumulate_grad_batches"] for side in (saved, config)}) == 1:
        free.add("trainer.accumulate_grad_batches")
    refuse_changes(saved, config, folder, but=free - {*swept, *(f"choice.{key}" for key in swept)})
