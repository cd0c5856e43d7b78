"""Rows as hashes of their input cells, by which a run tells the rows that it and its ancestors trained on.

A run keeps them in its folder, and never in model/ or an export: a hash shows whether a guessed text was in the data.
"""

import json
import os
import shutil
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from runner.data.files import DataFile
from runner.data.scratch import Scratch
from runner.data.split import TEST, TRAIN, find_crowds, hash_rows
from runner.errors import UsageError
from runner.runs.atomic import replacing, writing

# The columns beside the inputs: the split, and hashes of the row's id, of its parser's GROUP and of its data.group.
SPLIT, NAME, SAME_AS, UNIT = "_split", "_id", "_group", "_unit"
NO_COPIES = 0  # the key of a row that is equal to others only by chance
TRAINED, TESTED = 1 << TRAIN, 1 << TEST  # bits of what `splits_of` returns

_LOWER, _SPACES = bytes(range(256)).lower(), bytes(code for code in range(128) if chr(code).isspace())
_BLANK = xxhash.xxh3_64_intdigest(b"")
_ODD = np.uint64(0x9E3779B97F4A7C15)
_OWN_FILE, _STREAMED = "own.arrow", ".streamed"
_BYTES_AT_ONCE = 8 << 20


def folded(text: bytes) -> bytes:
    """Return what a text shares with its copies in another case, spacing or Unicode form."""
    if text.isascii():
        return text.translate(_LOWER, _SPACES)
    return "".join(unicodedata.normalize("NFKC", text.decode()).casefold().split()).encode()


def hash_cells(column: pa.ChunkedArray, scratch: Scratch, exactly: bool = False) -> np.ndarray:
    return scratch.by_slice(len(column), lambda part: hash_rows([column[part]], 0, None if exactly else folded))


def file_mark(file: DataFile) -> str:
    """Name a local file by its size and its start, so that it is known again after a move."""
    if not file.path.is_file():
        return xxhash.xxh3_64_hexdigest(f"{file}/{file.name}".encode())
    with file.open() as stream:
        return xxhash.xxh3_64_hexdigest(stream.read(1 << 16), file.path.stat().st_size)


def add_streamed(folder: Path, hashes: np.ndarray) -> None:
    """Add a window's rows to the record in `folder`, before any weights that have learned them are saved."""
    path = (folder / _OWN_FILE).with_suffix(_STREAMED)
    with writing(path), path.open("ab") as file:
        file.truncate(file.tell() // 8 * 8)  # a kill may have left half a hash
        file.write(hashes.tobytes())
        file.flush()
        os.fsync(file.fileno())


@dataclass(frozen=True)
class RowHashes:
    """The rows of all splits. Those of one split are in the order of the corpus's table."""

    table: pa.Table  # uint64, with a column for each input, and those named above
    text: Sequence[str]
    audio: Sequence[str]
    labelled: bool  # false for a language model, which learns the text itself
    streamed: Sequence[str] = ()  # the `file_mark` of each file whose rows are trained on, but not all listed
    streamed_rows: Path | None = None  # a file of uint64: the `cell_hashes` of the rows that training took from those

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.table.column_names if name not in (SPLIT, NAME, SAME_AS, UNIT)]

    def keys(self, names: Sequence[str], part: slice = slice(None)) -> np.ndarray:
        """Return one hash a row for these columns together."""
        keys = np.zeros(len(self.table[part]), np.uint64)
        for name in names:
            keys = keys * _ODD + self.table[name][part].to_numpy()
        return keys

    def without_text(self, names: Iterable[str]) -> np.ndarray:
        blank = np.ones(len(self), bool)
        for name in set(names) & set(self.text):
            blank &= pc.equal(self.table[name], pa.scalar(_BLANK, pa.uint64())).to_numpy()
        return blank

    def copy_keys(self, scratch: Scratch) -> np.ndarray:
        """Return uint64 [rows]: equal for rows that are copies of each other, or NO_COPIES."""
        names = [SAME_AS] if SAME_AS in self.table.column_names else self.inputs
        keys, blank = scratch.by_slice(len(self), lambda part: self.keys(names, part)), self.without_text(self.text)
        for crowd in find_crowds(keys, blank, scratch):
            keys[keys == crowd] = NO_COPIES
        return keys

    def splits_of(self, rows: "RowHashes", scratch: Scratch) -> np.ndarray:
        """Return uint8 [rows], with the bit 1 << split set for each of our splits that holds the row or a copy."""
        found = np.zeros(len(rows), np.uint8)
        if pairs := self._paired_columns(rows):
            ours, theirs = list(pairs), list(pairs.values())
            keys = self.keys(ours)
            # Common values of a few columns do not tell one row from another. In the same file, its id does.
            vague = self.without_text(ours) | (len(ours) < len(self.inputs))
            crowded = vague & np.isin(keys, find_crowds(keys, vague, scratch))
            found = self._look_up(keys, rows.keys(theirs), ~crowded)
            by_id = self._look_up(self.keys([*ours, NAME]), rows.keys([*theirs, NAME])) if crowded.any() else found
            if np.count_nonzero(by_id) >= 0.99 * np.isin(rows[NAME], self[NAME]).sum():
                found |= by_id
        if SAME_AS in self.table.column_names and SAME_AS in rows.table.column_names:
            found |= self._look_up(self[SAME_AS], rows[SAME_AS])
        for name in {*rows.text, SAME_AS} & set(rows.table.column_names) if self.streamed_rows else ():
            found[self._was_streamed(rows[name])] |= TRAINED
        if set(self.streamed) & set(rows.streamed):  # the same file may be cut into other rows, as by data.unit
            found[found == 0] = TRAINED
        return found

    def streamed_parts(self) -> Iterator[np.ndarray]:
        """Yield the hashes in `streamed_rows` a part at a time, since they need not fit in memory."""
        if self.streamed_rows:
            with self.streamed_rows.open("rb") as file:
                while part := file.read(_BYTES_AT_ONCE):
                    yield np.frombuffer(part, np.uint64, len(part) // 8)

    def _was_streamed(self, hashes: np.ndarray) -> np.ndarray:
        distinct, of_row = np.unique(hashes, return_inverse=True)
        found = np.zeros(len(distinct), bool)
        for part in map(np.sort, self.streamed_parts() if len(distinct) else ()):  # a search in order is much faster
            places = distinct.searchsorted(part)
            found[places[distinct.take(places, mode="clip") == part]] = True
        return found[of_row]

    def tested_as(self, rows: "RowHashes") -> np.ndarray:
        """Mark the rows that have both the inputs and the id of one of our test rows, and of no other row."""
        names = [*self.inputs, NAME]
        return self._look_up(self.keys(names), rows.keys(names)) == TESTED

    def _look_up(self, ours: np.ndarray, theirs: np.ndarray, among: np.ndarray | bool = True) -> np.ndarray:
        found, splits = np.zeros(len(theirs), np.uint8), self[SPLIT]
        for split in range(TEST + 1):
            found[np.isin(theirs, ours[among & (splits == split)])] |= 1 << split
        return found

    def _paired_columns(self, rows: "RowHashes") -> dict[str, str]:
        """Pair our input columns with theirs: by name, and texts or clips under other names by what they hold."""
        pairs = {name: name for name in self.inputs if name in rows.inputs}
        for ours in (name for name in (*self.text, *self.audio) if name not in pairs):
            free = [name for name in (*rows.text, *rows.audio) if name not in pairs.values()]
            shared = {name: int((np.intersect1d(self[ours], rows[name]) != _BLANK).sum()) for name in free}
            if any(shared.values()):
                pairs[ours] = max(shared, key=shared.__getitem__)
        if not pairs and len(self.inputs) == len(rows.inputs):
            return dict(zip(self.inputs, rows.inputs, strict=True))
        return pairs

    def write(self, path: Path) -> None:
        about = json.dumps({key: value for key, value in vars(self).items() if key not in ("table", "streamed_rows")})
        table = self.table.replace_schema_metadata({"about": about})
        with path.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
        if self.streamed_rows:
            shutil.copyfile(self.streamed_rows, path.with_suffix(_STREAMED))

    @classmethod
    def read(cls, path: Path) -> "RowHashes":
        try:
            table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
            about, streamed = json.loads(table.schema.metadata[b"about"]), path.with_suffix(_STREAMED)
            return cls(table.replace_schema_metadata(), **about, streamed_rows=streamed if streamed.exists() else None)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UsageError(f"{path} is damaged ({error}). Copy the run's folder again.") from None


@dataclass(frozen=True)
class Record:
    """The rows of a run, and of each run that it descends from by init_from."""

    own: RowHashes | None = None  # None if the run takes no step, or has not opened its data yet
    ancestors: tuple[RowHashes, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.runs)

    @property
    def runs(self) -> tuple[RowHashes, ...]:
        return self.ancestors if self.own is None else (*self.ancestors, self.own)

    def inherited(self) -> "Record":
        """Return the record with which a run that starts from this one begins."""
        return Record(ancestors=self.runs)

    def before_training(self) -> "Record":
        return replace(self, own=None)

    def splits_of(self, rows: RowHashes, scratch: Scratch, as_learned: bool = True) -> np.ndarray:
        """Join `RowHashes.splits_of` over the runs that learned what `rows` are scored on, or over the others.

        A language model has seen no label of a text, and a classifier has not learned to write it.
        """
        found = np.zeros(len(rows), np.uint8)
        for run in self.runs:
            if (run.labelled == rows.labelled) == as_learned:
                found |= run.splits_of(rows, scratch)
        return found

    def trained_on(self, rows: RowHashes, scratch: Scratch) -> np.ndarray:
        """Mark the rows that a score must not count as unseen. The run's own test rows are never among them."""
        seen = self.splits_of(rows, scratch) & TRAINED > 0
        if self.own is None:
            return seen
        tested = self.own.splits_of(rows, scratch) & TESTED > 0
        if (seen & ~tested).any():  # the file holds training rows, so only its id tells a test row from its twin
            tested &= self.own.tested_as(rows)
        return seen & ~tested

    def digest(self) -> list[str]:
        digests = []
        for run in self.runs:
            digest = xxhash.xxh3_64(repr([run.inputs, *map(list, (run.text, run.streamed)), run.labelled]).encode())
            digest.update(run.keys([*run.inputs, NAME]).tobytes() + run[SPLIT].tobytes())
            for part in run.streamed_parts():
                digest.update(part.data)
            digests.append(digest.hexdigest())
        return digests

    def write(self, folder: Path) -> None:
        with replacing(folder) as draft:
            draft.mkdir()
            for number, run in enumerate(self.ancestors):
                run.write(draft / f"{number:03}.arrow")
            if self.own is not None:
                self.own.write(draft / _OWN_FILE)

    @classmethod
    def read(cls, folder: Path) -> "Record":
        own = RowHashes.read(folder / _OWN_FILE) if (folder / _OWN_FILE).is_file() else None
        return cls(own, tuple(map(RowHashes.read, sorted(folder.glob("[0-9]*.arrow")))))
