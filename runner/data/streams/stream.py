"""A source that is read as training goes. See docs/streams.md.

A survey of its rows is parsed and split as a table is. What a stream adds is a cap on the held-out rows, a
bounded sample to fit on, and passes over the files that skip whatever is held out.
"""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import xxhash

from runner.console import notice
from runner.data.corpus import Columns, Corpus
from runner.data.files import DataFile, TableReader
from runner.data.files.locate.split_names import SPLIT_NAMES, FilesBySplit
from runner.data.rows.cells import Cells, all_left_out
from runner.data.rows.parsed import HEAD_ROWS, Parsed
from runner.data.rows.samples import made_up_prose
from runner.data.rows.split_column import AUTO
from runner.data.rows.splitting import COPY_OF_HELD_OUT, LEFT_OUT, OVER_LIMIT, SIZE_KEYS
from runner.data.seen import SPLIT, RowHashes, file_mark, folded
from runner.data.source import Source
from runner.data.split import TEST, TRAIN, VAL
from runner.data.streams.mixture import MixedSource, Mixture, check_count, in_turns
from runner.data.streams.passes import FilePasses, Passes, TablePasses, with_source
from runner.data.streams.shards import find_shards
from runner.data.streams.shuffled import Shuffled, shuffled_copy
from runner.data.streams.survey import Survey, digest_of_texts, fingerprint, survey_files, without_copies
from runner.errors import UsageError, require

SURVEY_BYTES = 32 << 20  # a source's; one that fits is counted exactly and kept in memory
FIT_BYTES = 6 << 20  # all sources'
UNCOUNTED_EPOCH_ROWS = 100_000
_KEYS_OF_STREAMS = ("eval_rows", "eval_mb", "retries", "retry_wait_s", "split_by", "hash_files", "shuffle_gb")
_KEYS_OF_WHOLE_TABLES = ("extra", "id", "group", "row_weight", "order_by", "folds", "hub_files", "sample", "exclude")


@dataclass(kw_only=True)
class Streamable(Source):
    """A parser whose rows can be read one at a time. In a stream, each row travels as one text until it is needed."""

    stream: bool = False
    eval_rows: int = 5000  # with eval_mb, caps each source's validation split and its test split
    eval_mb: float = 2.0
    retries: int = 8
    retry_wait_s: float = 1.0
    split_by: Literal["input", "trimmed"] = "input"
    hash_files: bool = True
    shuffle_gb: float = 2.0

    def __post_init__(self) -> None:
        self._told: set[str] = set()
        self.streamed_files: list[str] = []  # the marks of the training files, if the survey holds only part of them
        if self.is_streamed:
            self.refuse_keys(_KEYS_OF_WHOLE_TABLES, "cannot apply to a stream. Remove it.")
            require(self.split_column in (None, AUTO), "data.split_column cannot apply to a stream. Remove it.")
        else:
            self.refuse_keys(_KEYS_OF_STREAMS, "applies to streams. Set data.stream=true, or remove it.")
        require(self.shuffle_gb >= 0, f"data.shuffle_gb must be 0 or more, not {self.shuffle_gb}.")
        check_count("data.eval_rows", self.eval_rows)
        check_count("data.retries", self.retries, 0)
        for key in "eval_mb", "retry_wait_s":
            require(0 < getattr(self, key) < math.inf, f"data.{key} must be above 0, not {getattr(self, key)}.")
        super().__post_init__()

    @property
    def is_streamed(self) -> bool:
        return self.stream or bool(self.sources) or self.context.member is not None

    def open(self) -> Corpus:
        return _open_stream(self) if self.is_streamed else super().open()

    @abstractmethod
    def open_shard(self, file: DataFile) -> TableReader:
        """Open a file for `texts`."""

    @abstractmethod
    def texts(self, reader: TableReader, skip: int) -> Iterator[str]:
        """Yield one text for each row after the first `skip`, and "" for a row that is of no use."""

    @abstractmethod
    def stream_columns(self) -> Columns:
        """Name the columns that `rows_of` makes."""

    @abstractmethod
    def rows_of(self, texts: Sequence[bytes], ids: Sequence[str]) -> pa.Table:
        """Turn texts into the cells that `parse` takes."""

    @abstractmethod
    def skipped(self, empty_texts: int) -> Counter[str]:
        """Count by reason the rows for which `texts` gave ""."""

    def row_hashes(self, *arguments: Any, **keywords: Any) -> RowHashes:
        return replace(super().row_hashes(*arguments, **keywords), streamed=self.streamed_files)

    def streamed_hashes(self, rows: pa.Table) -> np.ndarray:
        """Return, end to end, the hashes by which the record knows these rows of `rows_of`."""
        hashes = self.cell_hashes(rows, self.stream_columns(), np.ones(len(rows), bool), self.context.cache.scratch)
        return np.concatenate(list(hashes.values()))

    def copy_key(self, text: bytes) -> bytes:
        """Return what a text shares with its copies. Those of a held-out text are never trained on."""
        return text.strip()

    def copy_hash(self, text: bytes) -> int:
        key = self.copy_key(text)
        return xxhash.xxh3_64_intdigest(folded(key) if self.copies == "alike" else key, self.split_seed)

    def keys_of_reading(self) -> str:
        """Spell the keys that `texts` may depend on. One that a parser adds counts, to be safe."""
        shared = {key.name for key in fields(Streamable)} - {"text", "target", *vars(self.read_options())}
        return repr([getattr(self, key.name) for key in fields(self) if key.name not in shared])

    def tell_once(self, message: str) -> None:
        """Print a notice, but not again in each pass."""
        if message not in self._told:
            self._told.add(message)
            notice(self.context.named(message))


@dataclass
class _Surveyed:
    """One source's surveyed rows of all splits, end to end. The arrays have a value for each."""

    source: Streamable
    shards: list[DataFile]  # those of the training split
    first: Survey  # of these shards; its rows come first
    shuffled: Shuffled | None  # their copy, from which the survey was then drawn
    parsed: Parsed
    sizes: np.ndarray
    hashes: np.ndarray  # those that the split went by
    copy_hashes: np.ndarray
    digest: bytes

    def places(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.parsed.splits == split)

    def rows(self, places: np.ndarray) -> pa.Table:
        return with_source(self.parsed.rows.select(self.parsed.columns).take(places), self.source.context.member)

    def within(self, places: np.ndarray, rows: int | None, size: float) -> np.ndarray:
        """Return those of `places` that fit both caps, at least one, picked by hash and so evenly from all over."""
        by_hash = places[np.argsort(self.hashes[places].byteswap(), kind="stable")]
        return np.sort(by_hash[: max(np.searchsorted(np.cumsum(self.sizes[by_hash]), size, "right"), 1)][:rows])

    def held_out(self, from_training_files: bool = False) -> np.ndarray:
        count = len(self.first.texts) if from_training_files else None
        return self.copy_hashes[:count][self.parsed.splits[:count] > TRAIN]


def _open_stream(stream: Streamable) -> Mixture:
    members = stream.members()
    origin, shards = find_shards(stream, members)
    for split, key in SIZE_KEYS.items():
        if getattr(stream, key) and all(split in shards.get(name, {}) for name in members):
            raise UsageError(
                f"data.{key} cannot apply: the data has a {SPLIT_NAMES[split]} split of its own. Remove it."
            )
    surveyed = [_survey(member, shards.get(name, {})) for name, member in members.items()]

    parts, fit, hashes, dropped = [], [], [], Counter[str]()
    for own in surveyed:
        # As in a table, a source's own validation and test files take nothing from its training files.
        held_out = np.concatenate([each.held_out(each is own and not stream.drop_copies) for each in surveyed])
        offered = own.places(TRAIN)
        usable = offered[~np.isin(own.copy_hashes[offered], held_out)]
        if not len(usable):
            raise _nothing_to_train_on(own.source)
        fit.append(own.rows(own.within(usable, None, FIT_BYTES / len(surveyed))))
        parts.append(_part(own, usable, held_out))
        listed = np.concatenate([usable, own.places(VAL), own.places(TEST)])
        hashes.append(own.parsed.hashes.table.append_column(SPLIT, [own.parsed.splits]).take(listed))
        skipped = own.shuffled.skipped if own.shuffled else own.source.skipped(own.first.blank)
        dropped.update({**skipped, COPY_OF_HELD_OUT: len(offered) - len(usable)})
        dropped.update(own.parsed.summary.dropped)
    streamed = [mark for own in surveyed if not own.source.limit for mark in own.parsed.hashes.streamed]
    return Mixture(
        **vars(replace(surveyed[0].parsed.summary, dropped=dict(+dropped), digest=_digest(surveyed))),
        origin=origin,
        train=pa.concat_tables(fit),
        val=pa.concat_tables(own.rows(own.places(VAL)) for own in surveyed),
        test=pa.concat_tables(own.rows(own.places(TEST)) for own in surveyed),
        hashes=replace(surveyed[0].parsed.hashes, table=pa.concat_tables(hashes), streamed=streamed),
        head=in_turns([own.rows(np.arange(min(len(own.first.texts), HEAD_ROWS))) for own in surveyed]),
        epoch_rows=stream.epoch_rows or _one_pass(parts),
        parts=parts,
        by_tokens=stream.mix_by == "tokens",
        window_scale=stream.window_scale,
    )


def _survey(source: Streamable, files: FilesBySplit) -> _Surveyed:
    """Sample each split, split the rows, and cap those that are held out."""
    cap, shards = source.eval_mb * 2**20, {split: without_copies(source, own) for split, own in files.items()}
    if shards:
        size = max(SURVEY_BYTES, 10 * (source.eval_mb - 2) * 2**20)  # a raised cap needs more to choose from
        first, shuffled = _sample(source, TRAIN, shards[TRAIN], size, source.limit or 0)
    else:
        shuffled = None
        prose = made_up_prose(name := str(source.context.member))
        first = Survey(source, TRAIN, prose, [f"{name}/sample:{row + 1}" for row in range(len(prose))])
    if not first.texts:
        if reasons := +source.skipped(0):
            raise all_left_out(reasons)
        raise _nothing_to_train_on(source)
    surveys = [first]
    for split, key in SIZE_KEYS.items():
        if split in shards and getattr(source, key) != 0:
            surveys.append(_sample(source, split, shards[split], 4 * cap)[0])
            setattr(source, key, None if surveys[-1].texts else 0)  # any share is for the mixture's other sources

    source.drop_copies = False  # which rows are held out is known only after the caps, so the stream drops them itself
    columns, scratch = source.stream_columns(), source.context.cache.scratch
    source.streamed_files = [] if first.whole else [file_mark(shard) for shard in shards[TRAIN]]
    parsed = source.parse(Cells(surveys, {"data.text": columns.text, "data.target": columns.target}, None, scratch))
    texts, splits = [text for survey in surveys for text in survey.texts], parsed.splits
    digest = digest_of_texts(first.texts)
    if not first.whole:
        digest += repr([(shard.name, shard.size) for shard in shards[TRAIN]]).encode()
        if source.hash_files and source.limit is None:
            digest += fingerprint(shards[TRAIN], source.context.cache)
    for survey in surveys[1:]:
        digest += digest_of_texts([texts[row] for row in np.flatnonzero(splits == survey.split)])
    if not all(survey.whole for survey in surveys):  # the rows past the survey were never counted
        parsed.summary.dropped.pop(OVER_LIMIT, None)

    sizes, copy_hashes = np.array([len(text) for text in texts]), np.array([*map(source.copy_hash, texts)], np.uint64)
    hashes = source.content_hashes(parsed.rows, columns, parsed.usable, scratch)
    surveyed = _Surveyed(source, shards.get(TRAIN, []), first, shuffled, parsed, sizes, hashes, copy_hashes, digest)
    for split in SIZE_KEYS:
        places, pool = surveyed.places(split), next((survey for survey in surveys if survey.split == split), first)
        chosen = surveyed.within(places, source.eval_rows, cap)
        splits[np.setdiff1d(places, chosen)] = TRAIN if pool is first else LEFT_OUT
        if len(chosen) < len(places) or (len(chosen) and not pool.whole and source.limit is None):
            notice(
                f"Source {source.context.member}: the {SPLIT_NAMES[split]} split is capped at {len(chosen):,} rows "
                "(data.eval_rows, data.eval_mb)."
            )
    return surveyed


def _sample(
    source: Streamable, split: int, shards: list[DataFile], size: float, least_rows: int = 0
) -> tuple[Survey, Shuffled | None]:
    """Survey all of a small split, and an even sample of a large one wherever it can be shuffled."""
    start = survey_files(source, split, shards, size, least_rows)
    shuffled = None if start.whole else shuffled_copy(source, shards, start)
    if shuffled is None:
        return start, None
    del start  # so that two surveys are never in memory at once
    return shuffled.survey(split, size, least_rows), shuffled


def _part(own: _Surveyed, usable: np.ndarray, held_out: np.ndarray) -> MixedSource:
    """Train on the survey's rows if those are all, and else on the files."""
    source, first = own.source, own.first
    passes: Passes
    if first.whole or source.limit:
        passes = TablePasses(own.rows(usable), own.sizes[usable])
        skipped = first.blank, len(own.places(TRAIN)) - len(usable)
        size: int | None = len(usable)
    else:
        passes = FilePasses(source, own.shards, frozenset(held_out.tolist()), own.parsed.columns, own.shuffled)
        skipped = 0, 0
        cut = len(own.held_out(from_training_files=True))
        size = round((len(usable) + cut) / first.share_read) - cut if first.share_read else None
    return MixedSource(str(source.context.member), source.weight, source.on_end, passes, size, *skipped)


def _nothing_to_train_on(source: Streamable) -> UsageError:
    key = source.context.key
    return UsageError(
        f"Source {source.context.member} has no rows to train on: all are blank, or are also in a validation or "
        f"test split. Check {key}.path and {key}.text."
    )


def _digest(surveyed: list[_Surveyed]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(own.digest for own in surveyed))


def _one_pass(parts: list[MixedSource]) -> int:
    """Count the rows that the sources hold together."""
    used = [part for part in parts if part.weight]
    if any(part.size is None for part in used):
        notice(f"The sources' size is unknown, so an epoch is {UNCOUNTED_EPOCH_ROWS:,} rows. data.epoch_rows sets it.")
        return UNCOUNTED_EPOCH_ROWS
    rows = sum(part.size or 0 for part in used)
    if not all(part.passes.in_memory for part in used):
        notice(f"An epoch is {rows:,} rows, about one pass going by the files' size. data.epoch_rows sets it.")
    return rows
