"""What every source opens to: held-out rows, rows to fit on, and the training rows as a series of windows.

Rows are Arrow tables. Text, audio paths, categories and class names are large strings (text is never null); numbers,
regression targets and multilabel flags are float64, and null in an empty cell. Beside the columns in use they hold ID,
and in a mixture SOURCE.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from runner.data.audio.faults import Faults
from runner.data.audio.normalize import Normalizer
from runner.data.cache import digest_texts
from runner.data.scratch import slices
from runner.data.seeds import Purpose, generator
from runner.data.seen import SPLIT, UNIT, Record, RowHashes
from runner.data.split import TEST, VAL, as_plain_text
from runner.errors import UsageError

ID = "_id"  # string: the row's name in predictions.csv and in messages
SOURCE = "_source"  # string: the source that a mixture's row came from; scores are given for each
SECONDS = "_seconds"  # float64, beside an audio column: the clip's duration before any augmentation
WEIGHT = "_weight"  # float64, with data.row_weight: what the row's training loss is multiplied by
NEGATIVES = "_negatives"  # list of strings, under data=pairs: texts that do not match the row's query
ROW = "_row"  # int64, while transforms run: the place in its window of the row that an item came from

Origin = Literal["path", "hub", "sample", "python"]
TaskName = str  # a `kind`, which only the tasks look into


@dataclass(frozen=True)
class Columns:
    """The names of the columns in use, by what they hold."""

    text: tuple[str, ...] = ()
    audio: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    target: tuple[str, ...] = ()
    pair: tuple[str, ...] = ()  # the first two of `text`, if they are read as one field

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.text + self.audio + self.categorical + self.numeric

    @property
    def used(self) -> tuple[str, ...]:
        return self.inputs + self.target


@dataclass(frozen=True)
class Speech:
    """The settings that the fields of clips and transcripts are fitted from."""

    normalizer: Normalizer
    sample_rate: int | None
    mel_bins: int | None
    faults: Faults  # those that the clips' headers showed
    transcribed: bool  # the target is what is said


@dataclass(frozen=True)
class WindowRequest:
    """Everything that a window's rows may depend on."""

    seed: int
    epoch: int
    index: int  # of the window within the epoch
    draw: int  # rises with each refresh; while it stays, a table's windows keep their rows
    cursor: Any  # the `cursor_after` of the window before, across epochs too; None for a run's first
    changes: Mapping[str, Any]  # what the current stage changes under `data`
    count_tokens: Callable[[pa.Table], np.ndarray]  # int [rows], for mixing by tokens
    scale: int = 1  # a stream's window holds this many times its usual rows and bytes


@dataclass(frozen=True)
class RowWindow:
    rows: pa.Table
    start: float  # the share of the epoch's source rows that came before these
    end: float  # exactly 1.0 in the epoch's last window, and only there
    identity: tuple[int, ...]  # seeds the transforms: equal for windows that must give equal items
    places: np.ndarray | None = field(default=None, compare=False)  # in Corpus.train, whose encoding then serves
    cursor_after: Any = None  # plain JSON values; saved in checkpoints
    report: Mapping[str, float] = field(default_factory=dict)  # logged once the window has been trained on
    # The number of each row among those of `Corpus.row_counts`, where `places` does not give it.
    numbers: np.ndarray | None = field(default=None, compare=False)
    # uint64: what the record knows those rows by that were read from files, since `Corpus.hashes` lacks them.
    hashes: np.ndarray | None = field(default=None, compare=False)


@dataclass(kw_only=True)
class Corpus(ABC):
    columns: Columns
    task: TaskName
    labels: tuple[str, ...]  # class names, or the target columns; none for language models and CTC
    origin: Origin
    digest: str
    train: pa.Table  # what is fitted on: all training rows, or a bounded sample of a stream's
    val: pa.Table
    test: pa.Table
    head: pa.Table  # the first usable rows as read, before the split, for `inspect`
    epoch_rows: int  # source rows in an epoch
    dropped: dict[str, int]  # rows left out, by reason
    whole_epochs: bool = False  # each epoch has the same rows; else it goes on where the one before ended
    streamed: bool = False  # training rows are not in `train`, so its encoding is not worth caching
    target_scale: Literal["linear", "log"] = "linear"
    class_weights: Literal["balanced"] | dict[str, float] | None = None
    id_name: str | None = None  # what the files call their id column
    from_lists: bool = False  # the target columns are the labels that were found in one column of lists
    named_classes: bool = False  # the one target column holds names from `labels`
    has_classes: bool = False  # each row has a class, or a flag for each label
    positive: str | None = None  # the class that a binary task scores
    speech: Speech | None = None  # where there is a column of clips
    own_types: dict[str, pa.DataType] | None = None  # of the columns that are held as text, once a transform has asked
    hashes: RowHashes | None = None  # of the rows of all splits; None for a source of the user's own
    earlier: Record = field(default_factory=Record)  # the rows of the runs that this one descends from
    split_facts: dict[str, Any] = field(default_factory=dict)  # further keys of results.json

    @abstractmethod
    def window(self, request: WindowRequest) -> RowWindow:
        """Called from one background thread, mostly in order, but any request must give the same rows any time."""

    def check_changes(self, changes: Mapping[str, Any]) -> None:
        """Refuse, before training, a stage's `data` changes that `window` would not honour."""
        if changes:
            raise UsageError(f"A stage cannot change data.{min(changes)} for this data. Remove it from refresh.stages.")

    def row_counts(self) -> dict[str, int]:
        """Count the training rows of each source, so that each row can have a place for its loss."""
        return {"": len(self.train)}

    def groups(self, split: Literal["val", "test"]) -> np.ndarray | None:
        """Return uint64 [rows], equal for the rows of one data.group, or None if that key is not set."""
        if self.hashes is None or UNIT not in self.hashes.table.column_names:
            return None
        return self.hashes[UNIT][self.hashes[SPLIT] == (VAL if split == "val" else TEST)][: len(getattr(self, split))]

    def judge_samples(self, samples: list[str]) -> dict[str, float | None]:
        """Return scores for what a language model wrote, where the data has a way to tell."""
        return {}

    def facts(self) -> dict[str, Any]:
        """Return the `data/*` keys of results.json."""
        clips = {"train": self.train, "val": self.val, "test": self.test} if self.speech else {}
        return {
            "data/origin": self.origin,
            "data/digest": self.digest,
            "data/train_rows": self.epoch_rows if self.streamed else len(self.train),
            "data/val_rows": len(self.val),
            "data/test_rows": len(self.test),
            "data/val_digest": self.scored_digest(self.val),
            "data/test_digest": self.scored_digest(self.test),
            **({} if self.positive is None else {"data/positive": self.positive}),
            **self.split_facts,
            "data/dropped_rows": sum(self.dropped.values()),
            **{f"data/dropped/{reason}": count for reason, count in self.dropped.items()},
            **{f"data/{name}_hours": float(np.sum(rows[SECONDS].to_numpy())) / 3600 for name, rows in clips.items()},
        }

    def scored_digest(self, rows: pa.Table) -> str:
        """Digest what a score is measured against, whatever columns the model reads."""
        columns = [rows[name] for name in (ID, *(self.columns.target or self.columns.text))]
        return digest_texts(as_plain_text(column[part]) for column in columns for part in slices(len(rows)))[:16]


@dataclass(kw_only=True)
class TableCorpus(Corpus):
    """Training rows that are all at hand. A small table is one window, and a large one several seeded slices."""

    window_rows: int
    judge: Callable[[list[str]], dict[str, float | None]] | None = None

    def window(self, request: WindowRequest) -> RowWindow:
        epoch_rows = request.changes.get("epoch_rows") or self.epoch_rows
        count = -(-epoch_rows // self.window_rows)
        start, end = (epoch_rows * index // count for index in (request.index, request.index + 1))
        cursor = request.cursor
        if self.whole_epochs and not request.changes.get("epoch_rows"):
            order = generator(request.seed, Purpose.WINDOW_ORDER, request.epoch).permutation(count).tolist()
            part = order[request.index]
            places = self._shuffled(request.seed, request.draw)[part::count]
            identity: tuple[int, ...] = (part,)
            start = sum(len(range(earlier, epoch_rows, count)) for earlier in order[: request.index])
            end = start + len(places)
        else:
            passes, offsets = np.divmod(np.arange(end - start) + (cursor or 0), len(self.train))
            places = np.concatenate([self._shuffled(request.seed, n)[offsets[passes == n]] for n in np.unique(passes)])
            identity, cursor = (request.epoch, request.index), (cursor or 0) + end - start
        places = np.sort(places).astype(np.int64)
        whole = len(places) == len(self.train) and bool((np.diff(places) == 1).all())
        rows = self.train if whole else take_rising(self.train, places)
        return RowWindow(rows, start / epoch_rows, end / epoch_rows, identity, places, cursor)

    def _shuffled(self, seed: int, number: int) -> np.ndarray:
        """Return what `permutation` would, in at most half its memory."""
        order = np.arange(len(self.train), dtype=np.min_scalar_type(len(self.train)))
        generator(seed, Purpose.WINDOW_ROWS, number).shuffle(order)
        return order

    def check_changes(self, changes: Mapping[str, Any]) -> None:
        rows = changes.get("epoch_rows")
        if rows is not None and (not isinstance(rows, int) or rows < 1):
            raise UsageError(f"A stage sets data.epoch_rows={rows}. Give a whole number of 1 or more.")
        super().check_changes({key: value for key, value in changes.items() if key != "epoch_rows"})

    def judge_samples(self, samples: list[str]) -> dict[str, float | None]:
        return self.judge(samples) if self.judge else {}


def take_rising(rows: pa.Table, places: np.ndarray) -> pa.Table:
    """`rows.take(places)` for sorted places. Arrow's own first copies each whole column into one chunk."""
    parts = rows.to_batches()
    starts = np.cumsum([0, *map(len, parts)])
    shares = np.split(places, np.searchsorted(places, starts[1:-1]))
    taken = [part.take(share - start) for part, share, start in zip(parts, shares, starts, strict=False) if len(share)]
    return pa.Table.from_batches(taken, rows.schema).combine_chunks()
