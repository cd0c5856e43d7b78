"""The keys that say where a table is, and the files that they lead to."""

import pkgutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pyarrow as pa

from runner.console import notice
from runner.data.context import Context
from runner.data.corpus import Columns
from runner.data.files import DataFile, format_1
from runner.data.files.locate import folder_tables
from runner.data.files.locate.ignored import with_zips_opened
from runner.data.files.locate.listing import check_url
from runner.data.files.locate.paths import Found, announce, choose_files, find_tables, named_splits
from runner.data.files.locate.split_names import (
    PATH_KEYS,
    SPLIT_NAMES,
    TRAIN,
    FilesBySplit,
    UnclearSplits,
    sort_into_splits,
    split_named_by,
)
from runner.data.files.objects import as_splits
from runner.data.sources.hub import HubData
from runner.data.sources.origin import Origin, from_python, settle
from runner.errors import UsageError, nearest, require


@dataclass(kw_only=True)
class TableLocation:
    """The part of a table source that finds its files. Subclasses may override `find` and `download`."""

    context: Context = field(default_factory=Context)
    name: str = "table"
    path: str | None = None
    val_path: str | None = None
    test_path: str | None = None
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

    def for_predicting(self, rows: pa.Table, columns: Columns) -> pa.Table:
        """Make rows that were read straight from one of `files()` ready for the model."""
        return rows

    def files(self, scratch: Path) -> tuple[Origin, FilesBySplit]:
        """Give the files of each split, and print the choice. Those that have to be made are written to `scratch`."""
        require(self.sample is not None or self.fallback == "error", f"data.fallback: {self.name} has no sample.")
        for key in PATH_KEYS.values():
            check_url(getattr(self, key), f"data.{key}")
        named = named_splits(self.val_path, self.test_path, "data", find_tables)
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
        if origin == "python":
            found = self._passed_rows()
        elif origin == "hub":
            found = self.download(place, scratch)
        else:
            found = self.find(str(scratch) if origin == "sample" else place)
        try:
            old_rule = self.context.format == 1 and not named
            splits = format_1.table_splits(found.files, "data.path") if old_rule else choose_files(found, named, "data")
        except UnclearSplits:
            if origin not in ("hub", "python"):
                raise
            raise _unclear_splits(place, [Path(file.name).stem for file in found.files]) from None
        announce(splits, "data")
        for split, folders in splits.items():
            if texts_under := named.get(split, found).texts_of_classes:
                texts = [text for folder in folders for text in texts_under[folder]]
                table = scratch / f"{SPLIT_NAMES[split]}.jsonl"
                splits[split] = [folder_tables.class_table(texts, getattr(self, "encoding", None), table)]
        return origin, splits

    def find(self, path: str) -> Found:
        """Find the tables at a path or a URL."""
        require(path, "data.path is empty. Give it a value.")
        if self.context.format == 1:
            return Found(format_1.find_tables(path, "data.path"))
        return find_tables(path, "data.path")

    def download(self, hub_id: str, scratch: Path) -> Found:
        """Fetch a hub data set as files, or loaded rows, that are named after their splits."""
        data = HubData(hub_id, self.subset, self.revision)
        if self.hub_files and hub_id == self.hub:
            files = data.download_files(self.hub_files)
            # Release 1 read their whole folder, where other downloads from the repository may lie too.
            return self.find(str(files[0].path.parent)) if self.context.format == 1 else Found(with_zips_opened(files))
        if self.context.format == 1:
            return self.find(str(data.format_1_files(self.split, scratch)))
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
