"""`data.exclude`: a table whose column `id` lists rows to leave out of training."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from runner.console import excerpt, notice
from runner.data.corpus import ID
from runner.data.files import DataFile, TableReader, Wanted
from runner.data.files.locate.split_names import SPLIT_WORDS, TRAIN
from runner.data.files.request import ReadOptions
from runner.data.rows.cells import Cells
from runner.errors import require, some_names
from runner.runs.spreadsheet import formula_safe

_KEY = "data.exclude"


@dataclass(frozen=True)
class Exclusions:
    path: str
    lines: list[tuple[str, int]]  # an id, and the split that its line names, which is TRAIN where it names none

    @classmethod
    def read(cls, path: str) -> "Exclusions":
        file = DataFile(path)
        require(file.path.is_file(), f"{_KEY}: there is no file {path}. Give a table with a column `id`.")
        reader = TableReader(file, [Wanted(_KEY, "id"), Wanted(_KEY, "split", optional=True)], ReadOptions())
        ids, splits = reader.names
        rows = (row for chunk in reader.chunks() for row in chunk.to_pylist())
        lines = {(_plain(row[ids]), SPLIT_WORDS.get(row.get(splits, "").strip().lower(), TRAIN)) for row in rows}
        require(all(name for name, _ in lines), f"{_KEY}: a line of {path} has no id. Delete the whole line.")
        return cls(path, sorted(lines))

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(repr(self.lines).encode())

    def check_sources(self, names: Collection[str]) -> None:
        """In a mixture, an id starts with the name of its source."""
        self._refuse_unknown([name for name, _ in self.lines if name.partition("/")[0] not in names])

    def rows(self, cells: Cells, splits: np.ndarray, source: str | None) -> np.ndarray:
        """Mark the training rows that are listed. `source` is the name of these cells in a mixture."""
        prefix = f"{source}/" if source else ""
        lines = [(name.removeprefix(prefix), split) for name, split in self.lines if name.startswith(prefix)]
        ids = cells.scratch.map(pc.utf8_trim_whitespace, cells.table[ID])
        places = np.flatnonzero(pc.is_in(ids, pa.array([name for name, _ in lines], pa.large_string())).to_numpy())
        found = list(zip(ids.take(places).to_pylist(), cells.file_split[places].tolist(), strict=True))
        self._refuse_unknown([prefix + name for name in sorted(dict(lines).keys() - dict(found).keys())])
        # Rows without ids are numbered within each split's files, so line "7, test" does not mean training row 7.
        meant = {name for name, _ in set(lines) - {row for row in found if row[1] != TRAIN}}
        listed = np.zeros(len(splits), bool)
        listed[places] = [name in meant and split == TRAIN for name, split in found]
        listed &= splits == TRAIN
        kept = len(dict(lines)) - len(pc.unique(ids.filter(listed)))
        others = f" {kept:,} other listed rows are not trained on, and stay where they are." if kept else ""
        notice(
            f"Left out {listed.sum():,} training rows that {_KEY} lists{f' for {source}' if source else ''}.{others}"
        )
        return listed

    def _refuse_unknown(self, ids: list[str]) -> None:
        require(
            not ids,
            f"{_KEY}: {self.path} lists ids that the data does not have: {excerpt(some_names(ids), 200)}. Use the data "
            "and the data.id that the list was made with, or delete these lines.",
        )


def _plain(cell: str) -> str:
    """Take off the apostrophe that keeps a spreadsheet from running an id as a formula."""
    cell = cell.strip()
    return cell[1:] if formula_safe(cell[1:]) == cell else cell
