"""Text sources become a Mixture: survey each, hold rows out, and keep those rows out of every source's training."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import xxhash

from runner.console import notice
from runner.data.corpus import ID, SOURCE, Columns
from runner.data.files import DataFile
from runner.data.sources.origin import Origin
from runner.data.split import TEST, VAL, assign_splits
from runner.data.streams.fingerprint import fingerprint
from runner.data.streams.formats import Reader
from runner.data.streams.mixture import Mixture, Part, in_turns
from runner.data.streams.passes import FilePasses, Passes, TablePasses
from runner.data.streams.sample import sample_texts
from runner.data.streams.settings import OnEnd, TextSettings
from runner.data.streams.survey import Survey, survey_files, survey_texts, without_copies
from runner.errors import UsageError

SURVEY_BYTES = 32 << 20  # a source's; one that fits is counted exactly and kept in memory
FIT_BYTES = 6 << 20  # all sources'
UNCOUNTED_EPOCH_ROWS = 100_000
_HEAD_ROWS = 1000

Splits = dict[str, list[DataFile]]


@dataclass(frozen=True)
class Located:
    """A source whose files are known. The sample has none."""

    reader: Reader
    splits: Splits
    weight: float
    on_end: OnEnd


@dataclass
class _Surveyed:
    source: Located
    shards: list[DataFile]
    rest: Survey  # of the training files, without the rows held out from them
    head: pa.Table
    digest: bytes
    held: dict[str, Survey] = field(default_factory=dict)


def open_text(settings: TextSettings, sources: list[Located], origin: Origin) -> Mixture:
    for key, split in ("val_size", "validation"), ("test_size", "test"):
        if getattr(settings, key) and all(split in source.splits for source in sources):
            raise UsageError(f"data.{key} cannot apply: the data has a {split} split of its own. Remove it.")
    mapped = {source.reader.columns for source in sources}
    only = mapped.pop() if len(mapped) == 1 else ()
    column = only[0] if len(only) == 1 and isinstance(only[0], str) and only[0] not in (ID, SOURCE) else "text"
    limits = settings.limits(len(sources))
    surveyed = [_survey(settings, source, column, limit) for source, limit in zip(sources, limits, strict=True)]
    held_out = np.concatenate([held.hashes for entry in surveyed for held in entry.held.values()])

    parts, fit, copies = [], [], 0
    for entry in surveyed:
        rest, reader = entry.rest, entry.source.reader
        usable = np.flatnonzero(~np.isin(rest.hashes, held_out))
        if not len(usable):
            raise UsageError(
                f"Source {reader.source} has no rows to train on: all are blank, or are also in a validation or "
                f"test split. Check {reader.key}.path and {reader.key}.text."
            )
        fit.append(rest.rows.take(rest.within(usable, None, FIT_BYTES / len(sources))))
        copies += (copied := len(rest.hashes) - len(usable))
        passes: Passes
        if rest.whole:
            passes, skipped = TablePasses(rest.rows.take(usable), [column]), (rest.blank, copied)
            size: int | None = len(usable)
        else:
            passes = FilePasses(reader, entry.shards, column, frozenset(held_out.tolist()), settings.split_seed)
            own = sum(len(held.hashes) for split, held in entry.held.items() if split not in entry.source.splits)
            size, skipped = round((len(usable) + own) / rest.share_read) - own if rest.share_read else None, (0, 0)
        parts.append(Part(reader.source, entry.source.weight, entry.source.on_end, passes, size, *skipped))

    dropped = {"blank": sum(entry.rest.blank for entry in surveyed), "copy_of_held_out": copies}
    return Mixture(
        columns=Columns(text=(column,)),
        task="language_model",
        labels=(),
        origin=origin,
        digest=xxhash.xxh3_64_hexdigest(b"".join(entry.digest for entry in surveyed)),
        train=pa.concat_tables(fit),
        val=pa.concat_tables(entry.held["validation"].rows for entry in surveyed),
        test=pa.concat_tables(entry.held["test"].rows for entry in surveyed),
        head=in_turns([entry.head for entry in surveyed]),
        epoch_rows=settings.epoch_rows or _one_pass(parts),
        dropped={reason: count for reason, count in dropped.items() if count},
        parts=parts,
        by_tokens=settings.mix_by == "tokens",
    )


def _survey(settings: TextSettings, source: Located, column: str, limit: int | None) -> _Surveyed:
    reader, name, seed, cap = source.reader, source.reader.source, settings.split_seed, settings.eval_mb * 2**20
    shards = {split: without_copies(reader, files) for split, files in source.splits.items()}
    if shards:
        size = max(SURVEY_BYTES, 10 * (settings.eval_mb - 2) * 2**20)  # a raised cap needs more to choose from
        found = survey_files(reader, shards["train"], column, seed, size, limit or 0)
    else:
        texts = sample_texts(name)
        found = survey_texts(reader, column, texts, [f"{name}/sample:{row + 1}" for row in range(len(texts))], seed)
    digest = found.digest()
    if not found.whole:
        digest += repr([(shard.name, shard.size) for shard in shards["train"]]).encode()
        if settings.context.format > 1 and limit is None:  # format 1 stored its digests without this
            digest += fingerprint(shards["train"], settings.context.cache)
    head = found.rows.take(np.arange(min(len(found.hashes), _HEAD_ROWS)))
    found = found.limited(limit)

    asked = {"validation": settings.val_size, "test": settings.test_size}
    shares = [0.0 if split in shards else 0.1 if share is None else share for split, share in asked.items()]
    cut = assign_splits(found.hashes, None, shares[0], shares[1])
    held, kept = {}, np.ones(len(cut), dtype=bool)
    for split, mark in ("validation", VAL), ("test", TEST):
        if official := split in shards and asked[split] != 0:
            pool = survey_files(reader, shards[split], column, seed, 4 * cap).limited(limit)
            places, digest = np.arange(len(pool.hashes)), digest + pool.digest()
        else:
            pool, places = found, np.flatnonzero(cut == mark)
        chosen = pool.within(places, settings.eval_rows, cap)
        held[split] = pool.take(chosen)
        if not official:
            kept[chosen] = False
        if len(chosen) < len(places) or (len(chosen) and not pool.whole):
            notice(
                f"Source {name}: the {split} split is capped at {len(chosen):,} rows (data.eval_rows, data.eval_mb)."
            )
    return _Surveyed(source, shards.get("train", []), found.take(np.flatnonzero(kept)), head, digest, held)


def _one_pass(parts: list[Part]) -> int:
    """Count the rows that the sources hold together."""
    used = [part for part in parts if part.weight]
    if any(part.size is None for part in used):
        notice(f"The sources' size is unknown, so an epoch is {UNCOUNTED_EPOCH_ROWS:,} rows. data.epoch_rows sets it.")
        return UNCOUNTED_EPOCH_ROWS
    rows = sum(part.size or 0 for part in used)
    if any(isinstance(part.passes, FilePasses) for part in used):
        notice(f"An epoch is {rows:,} rows, about one pass going by the files' size. data.epoch_rows sets it.")
    return rows
