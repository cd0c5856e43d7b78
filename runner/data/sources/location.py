"""The keys that say where a table is, and the files that they lead to."""

import pkgutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pyarrow as pa

from runner.data.context import Context
from runner.data.corpus import Columns
from runner.data.files import format_1, layouts
from runner.data.files.listing import check_url
from runner.data.files.locate import Found, announce, choose_files, find_tables, named_splits
from runner.data.files.splits import PATH_KEYS, SPLIT_NAMES, FilesBySplit, UnclearSplits
from runner.data.sources import hub
from runner.data.sources.origin import Origin, settle
from runner.errors import UsageError, require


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
        origin, place = settle(self.name, self.path, self.hub, fallback, self.origin, self.how_to_get)
        for key in ("subset", "split", "revision"):
            require(origin == "hub" or getattr(self, key) is None, f"data.{key} applies to hub data sets only.")
        if origin == "sample":
            require(self.sample is not None, f"data={self.name} has no built-in sample. Set data.path.")
            require(not named, "data.val_path and data.test_path do not go with the built-in sample. Set data.path.")
            pkgutil.resolve_name(str(self.sample))(scratch)
        found = (
            self.download(place, scratch)
            if origin == "hub"
            else self.find(str(scratch) if origin == "sample" else place)
        )
        try:
            old_rule = self.context.format == 1 and not named
            splits = format_1.table_splits(found.files, "data.path") if old_rule else choose_files(found, named, "data")
        except UnclearSplits:
            if origin != "hub":
                raise
            names = ", ".join(Path(file.name).stem for file in found.files)
            raise UsageError(
                f"It is unclear which splits of {place} to use: {names}. Pick the one to train on with data.split, "
                "and name any held-out files with data.val_path and data.test_path."
            ) from None
        announce(splits, "data")
        for split, folders in splits.items():
            if texts_under := named.get(split, found).texts_of_classes:
                texts = [text for folder in folders for text in texts_under[folder]]
                table = scratch / f"{SPLIT_NAMES[split]}.jsonl"
                splits[split] = [layouts.class_table(texts, getattr(self, "encoding", None), table)]
        return origin, splits

    def find(self, path: str) -> Found:
        """Find the tables at a path or a URL."""
        require(path, "data.path is empty. Give it a value.")
        if self.context.format == 1:
            return Found(format_1.find_tables(path, "data.path"))
        return find_tables(path, "data.path")

    def download(self, hub_id: str, scratch: Path) -> Found:
        """Fetch a hub data set as files that are named after their splits."""
        if self.hub_files and hub_id == self.hub:
            return self.find(str(hub.download_files(hub_id, self.hub_files, self.revision)))
        return self.find(str(hub.download_splits(hub_id, self.subset, self.split, self.revision, scratch)))
