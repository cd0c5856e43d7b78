"""The keys that say where a table is, and the files that they lead to."""

import pkgutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pyarrow as pa

from runner.data.context import Context
from runner.data.corpus import Columns
from runner.data.files import TableFile, find_files
from runner.data.files.splits import sort_into_splits
from runner.data.sources import hub
from runner.data.sources.origin import Origin, settle
from runner.errors import require


@dataclass(kw_only=True)
class TableLocation:
    context: Context = field(default_factory=Context)
    name: str = "table"
    path: str | None = None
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

    def files(self, scratch: Path) -> tuple[Origin, dict[int, list[TableFile]]]:
        """The files of each split. Those that have to be made are written to `scratch`."""
        require(self.sample is not None or self.fallback == "error", f"data.fallback: {self.name} has no sample.")
        origin, place = settle(self.name, self.path, self.hub, self.fallback, self.origin, self.how_to_get)
        for key in ("subset", "split", "revision"):
            require(origin == "hub" or getattr(self, key) is None, f"data.{key} applies to hub data sets only.")
        if origin == "sample":
            require(self.sample is not None, f"data={self.name} has no built-in sample. Set data.path.")
            pkgutil.resolve_name(str(self.sample))(scratch)
            place = str(scratch)
        elif origin == "hub" and self.hub_files and place == self.hub:
            place = str(hub.download_files(place, self.hub_files, self.revision))
        elif origin == "hub":
            place = str(hub.download_splits(place, self.subset, self.split, self.revision, scratch))
        return origin, sort_into_splits(find_files(place))
