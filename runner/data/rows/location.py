"""The keys that say where the data is, and the files that they lead to.

Named data comes from a path, $RUNNER_DATA, the hub or the built-in sample, in that order.
"""

import os
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from runner.console import notice
from runner.data.context import Context
from runner.data.corpus import Origin
from runner.data.files import DataFile
from runner.data.files.in_memory import as_splits
from runner.data.files.locate import folder_tables
from runner.data.files.locate.ignored import with_zips_opened
from runner.data.files.locate.paths import Found, announce, choose_files, find_tables, listed_files, named_splits
from runner.data.files.locate.split_names import (
    SPLIT_NAMES,
    TRAIN,
    FilesBySplit,
    UnclearSplits,
    sort_into_splits,
    split_named_by,
)
from runner.data.rows.hub import HubData, Refusal, is_hub_id, why_not_served
from runner.errors import UsageError, nearest, require


@dataclass(kw_only=True)
class Location:
    """The part of a source that finds its files. A parser may override `find` and `download`."""

    context: Context = field(default_factory=Context)
    name: str = "table"
    path: str | None = None
    val_path: str | None = None
    test_path: str | None = None
    files: dict[str, list[str]] | None = None  # by split: the names of the files at `path` that are read
    origin: Origin | None = None
    fallback: Literal["sample", "error"] = "error"
    sample: str | None = None  # a function that writes the built-in sample into a folder
    sample_name: str | None = None
    how_to_get: str = ""
    hub: str | None = None
    hub_files: list[str] | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None

    def locate(self, scratch: Path) -> tuple[Origin, FilesBySplit]:
        """Give the files of each split, and print the choice. Those that have to be made are written to `scratch`."""
        require(self.sample is not None or self.fallback == "error", f"data.fallback: {self.name} has no sample.")
        named = named_splits(self.val_path, self.test_path, "data", partial(find_tables, columns=self.side_names()))
        fallback = "error" if named else self.fallback  # real held-out rows would score a model of made-up ones
        origin: Origin
        if from_python(self.context.rows, self.path, self.origin):
            origin, place = "python", "data="
        else:
            origin, place = settle(
                self.name, self.path, self.hub, fallback, self.origin, self.how_to_get, self._is_cached
            )
        of_the_hub = ("subset", "revision") if origin == "python" else ("subset", "split", "revision")
        for key in of_the_hub:
            require(origin == "hub" or getattr(self, key) is None, f"data.{key} applies to hub data sets only.")
        if origin == "sample":
            require(self.sample is not None, f"data={self.name} has no built-in sample. Set data.path.")
            require(not named, "data.val_path and data.test_path do not go with the built-in sample. Set data.path.")
            pkgutil.resolve_name(str(self.sample))(scratch)
        if origin == "path" and self.files:
            splits = listed_files(place, self.files, "data") | {split: own.files for split, own in named.items()}
            announce(splits, "data")
            return origin, splits
        require(not self.files, "data.files names files at data.path, and this data has none. Remove it.")
        if origin == "python":
            found = self._passed_rows()
        elif origin == "hub":
            found = self.download(place, scratch)
        else:
            found = self.find(str(scratch) if origin == "sample" else place)
        try:
            splits = choose_files(found, named, "data")
        except UnclearSplits:
            if origin not in ("hub", "python"):
                raise
            raise _unclear_splits(place, [Path(file.name).stem for file in found.files]) from None
        if len(splits) > 1 or not self.context.only_scored:  # a file that is evaluated is no training split
            announce(splits, "data")
        for split, folders in splits.items():
            if texts_under := named.get(split, found).texts_of_classes:
                texts = [text for folder in folders for text in texts_under[folder]]
                table = scratch / f"{SPLIT_NAMES[split]}.jsonl"
                splits[split] = [folder_tables.class_table(texts, getattr(self, "encoding", None), table)]
        return origin, splits

    def find(self, path: str) -> Found:
        """Find the tables at a path or a URL."""
        return find_tables(path, "data.path", self.side_names())

    def side_names(self) -> list[str]:
        """Name the columns that may each be a file of parallel text, with an input first."""
        return []

    def download(self, hub_id: str, scratch: Path) -> Found:
        """Fetch a hub data set as files, or loaded rows, that are named after their splits."""
        data = HubData(hub_id, self.subset, self.revision)
        if self.hub_files and hub_id == self.hub:
            return Found(with_zips_opened(data.download_files(self.hub_files)))
        return Found(data.fetch(self.split, lambda names: _splits_in_use(hub_id, names), self.context.cache.root))

    def _is_cached(self) -> bool:
        data = HubData(str(self.hub), self.subset, self.revision)
        if self.hub_files:
            return data.cached_files(self.hub_files) is not None
        return data.fetched_before(self.split, self.context.cache.root) is not None or data.is_prepared()

    def _passed_rows(self) -> Found:
        splits = as_splits(self.context.rows)
        if self.split is not None and self.split not in splits:
            raise UsageError(f"data.split: data= has no split '{self.split}'. {nearest(self.split, splits)}")
        used = [splits[name] for name in ([self.split] if self.split else _splits_in_use("data=", list(splits)))]
        if any(rows.size is None for rows in used):
            notice("A table is read whole, so the IterableDataset has to end. Only data=text trains as it reads.")
        return Found(list(used))


def from_python(rows: object, path: str | None, origin: str | None) -> bool:
    """Tell whether the data is `rows`, which were passed as `data=`. Settings that contradict this are refused."""
    if rows is None:
        require(
            origin != "python",
            "This run's rows were passed from Python, and are not stored with it. To resume it, call runner.train "
            "again with the same data=. To predict, give a FILE. For a new run on files, set data.origin=null.",
        )
        return False
    require(path is None, f"data.path={path} does not go with data=. Remove one of them.")
    require(origin in (None, "python"), f"data.origin={origin} does not go with data=. Remove one of them.")
    return True


def settle(
    name: str,
    path: str | None,
    hub: str | None,
    fallback: Literal["sample", "error"],
    origin: str | None,
    how_to_get: str,
    is_cached: Callable[[], bool] = lambda: False,
) -> tuple[Origin, str]:
    """Decide where the data comes from, and give its path or hub id. An `origin` that was decided earlier stands.

    `is_cached` tells whether the hub's copy is on this machine already.
    """
    if path is not None:
        found: Origin = "hub" if is_hub_id(path) else "path"
        if origin not in (None, found):
            raise UsageError(f"data.origin={origin} does not go with data.path={path}. Remove one of them.")
        return found, path
    if origin == "sample":
        return "sample", ""
    if origin == "hub" and hub:
        return "hub", hub
    root = os.environ.get("RUNNER_DATA")
    if root and (folder := Path(root).expanduser() / name).exists():
        return "path", str(folder.absolute())
    refusal = why_not_served(hub) if hub else Refusal("it has no copy on the hub")
    # A rate limit passes, and the download waits for that.
    if hub and origin is None and (refusal is None or refusal.rate_limited or is_cached()):
        return "hub", hub
    if origin is None and fallback == "sample":
        return "sample", ""
    why = f"there is no $RUNNER_DATA/{name}" + (f", and {refusal.reason}" if refusal and origin is None else "")
    raise UsageError(f"data={name} needs data.path: {why}. {how_to_get}".rstrip())


def _splits_in_use(place: str, names: list[str]) -> list[str]:
    """Pick the training, validation and test splits by their names, and say which ones are left."""
    if len(names) > 1 and TRAIN not in map(split_named_by, names):
        raise _unclear_splits(place, names)
    try:
        splits = sort_into_splits([DataFile(name) for name in names], "data", by_glob=False, texts=False)
    except UnclearSplits:
        raise _unclear_splits(place, names) from None
    used = [file.name for files in splits.values() for file in files]
    if unused := [name for name in names if name not in used]:
        notice(f"Not read, since they are not the train, validation or test split of {place}: {', '.join(unused)}")
    return used


def _unclear_splits(place: str, names: list[str]) -> UsageError:
    return UsageError(
        f"It is unclear which splits of {place} to use: {', '.join(names)}. Pick the one to train on with data.split, "
        "and name any held-out files with data.val_path and data.test_path."
    )
