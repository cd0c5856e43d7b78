"""The record of the rows that a saved model and its ancestors trained on, and what a new run makes of it."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.config.build import build_source
from runner.config.trust import refuse_foreign_code
from runner.console import muted, notice
from runner.data.cache import Cache
from runner.data.corpus import ID, Corpus
from runner.data.files.columns import with_column
from runner.data.scratch import Scratch
from runner.data.seen import NAME, NO_COPIES, SPLIT, TRAINED, Record, RowHashes
from runner.data.split import TEST, TRAIN, VAL, count_shared, hash_rows
from runner.data.streams import mixture
from runner.data.streams.passes import FilePasses
from runner.data.window_size import LARGEST_SCALE
from runner.errors import RunError, UsageError, require
from runner.runs.folder import MODEL_FACTS, RunFolder, read_versioned
from runner.runs.spreadsheet import read_csv

_SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}
_MOST_LEARNED = 0.1  # of a split that came with the data; data sets share a few short texts by chance


def record_of(model: Path, cache_dir: str, data_path: str | None = None, trust_code: bool = False) -> Record | None:
    """Return the record of the run that this model/ lies in, or None after saying why there is none.

    A run that stored no record has its data read again. `data_path` is where that data may have moved to.
    """
    if RunFolder(model).model_dir.is_dir():  # beside a stored config, init_from stays as it was typed
        model = RunFolder(model).model_dir
    run = RunFolder(model.resolve().parent)
    digest = read_versioned(model / MODEL_FACTS).get("data/digest") if model.is_dir() else None
    if run.model_dir != model.resolve() or not run.exists() or run.results().get("data/digest", "") != digest:
        notice(f"Warning: {model} lies outside its run's folder, so it has no record of the rows that it trained on.")
        return None
    if run.record_dir.is_dir():
        return Record.read(run.record_dir)
    config: dict[str, Any] = {**run.as_begun(run.config()), "cache_dir": cache_dir}
    earlier = (config.get("init_from") and record_of(Path(config["init_from"]), cache_dir, data_path)) or Record()
    if not run.results().get("progress/steps"):
        return earlier.inherited()
    for moved in ({}, *([{"path": data_path, "origin": None}] if data_path else [])):
        try:
            if not trust_code:
                refuse_foreign_code(config, ("data",))
            with muted():
                corpus = build_source(config | {"data": config["data"] | moved}).open()
        except (UsageError, RunError):
            continue
        if (own := corpus.hashes if corpus.digest == digest else _by_stored_ids(run, corpus)) is not None:
            return Record(replace(own, streamed_rows=_streamed_again(run, corpus, cache_dir)), earlier.runs)
    notice(
        f"Warning: the run in {run.path} has no record of the rows that it trained on, and its data cannot be read "
        f"as it was. To have them told apart, put that data back at {config['data'].get('path') or 'its place'}."
    )
    return None


def _by_stored_ids(run: RunFolder, corpus: Corpus) -> RowHashes | None:
    """Find a run's rows in data that has changed since, as by growing, if its held-out ids still have their targets."""
    stored, rows = read_csv(run.rows_dir / "split.csv")[1:], pa.concat_tables([corpus.train, corpus.val, corpus.test])
    ids = {name: pa.array([row[0] for row in stored if row[1] == name], pa.large_string()) for name in _SPLITS}
    held_out = "test" if len(ids["test"]) else "val"
    found = rows.take(pc.index_in(ids[held_out], rows[ID].combine_chunks()).drop_null())
    is_alike = len(found) and corpus.scored_digest(found) == run.results().get(f"data/{held_out}_digest")
    if corpus.hashes is None or not is_alike or not len(ids["train"]):
        return None
    splits = np.full(len(corpus.hashes), -1, np.int8)
    for name, split in reversed(_SPLITS.items()):
        splits[np.isin(corpus.hashes[NAME], hash_rows([ids[name]], 0))] = split
    return replace(corpus.hashes, table=with_column(corpus.hashes.table, SPLIT, pa.array(splits)).filter(splits >= 0))


def _streamed_again(run: RunFolder, corpus: Corpus, cache_dir: str) -> Path | None:
    """Return `RowHashes.streamed_rows` for a run that stored none, by reading its files as far as it can have come."""
    local = []
    for part in corpus.parts if isinstance(corpus, mixture.Mixture) else ():
        if not isinstance(part.passes, FilePasses):
            continue
        if all(os.path.isfile(shard.location) for shard in part.passes.shards):
            local.append((part, part.passes))
        else:
            notice(
                f"Warning: the run in {run.path} kept no record of the rows that it streamed from source {part.name}, "
                "which is not local. It knows them in that source's own files alone, so score no copy of them."
            )
    if not local:
        return None
    seed, points = run.config()["seed"], run.metrics()
    logged = {part.name: max([0, *(point.get(f"source/{part.name}/rows", 0) for point in points)]) for part, _ in local}

    def build(folder: Path) -> None:
        with (folder / "hashes").open("wb") as file:
            for part, passes in local:
                for items in _start_of_pass(part, seed, logged[part.name]):
                    file.write(passes.hashes(items).tobytes())

    return Cache(cache_dir).entry("streams", [corpus.digest, run.config()["data"], seed, logged], build) / "hashes"


def _start_of_pass(part: mixture.MixedSource, seed: int, logged: int) -> Iterator[list[Any]]:
    """Yield a source's first `logged` rows in parts. A window is logged at its end, so the largest one follows them."""
    items, size, further = [], 0, 0
    with closing(part.rows(seed, mixture.Place())) as rows:
        for number, row in enumerate(rows, 1):
            items.append(row.item)
            size += row.size
            if len(items) == mixture.WINDOW_ROWS or size >= mixture.WINDOW_BYTES:
                yield items
                items, size, further = [], 0, further + (number > logged)
                if further > LARGEST_SCALE:
                    break
    yield items


def write_record(folder: RunFolder, config: dict[str, Any], corpus: Corpus, epochs: int) -> None:
    """Store a run's record, unless it has one. Training adds a stream's rows to it, window by window."""
    if corpus.hashes is None or folder.record_dir.is_dir():
        return
    begun, streamed = folder.parent_to_fork(config) or folder, None
    if begun.record_dir.is_dir():
        own = Record.read(begun.record_dir).own
        streamed = None if own is None else own.streamed_rows
    elif begun.last_checkpoint.exists() or begun.previous_checkpoint.exists():
        streamed = _streamed_again(begun, corpus, config["cache_dir"])
    own = replace(corpus.hashes, streamed_rows=streamed) if epochs or config.get("fork_from") else None
    Record(own, corpus.earlier.runs).write(folder.record_dir)


def record_at_start(config: dict[str, Any], folder: RunFolder) -> Record:
    """Return the ancestors of the run in this folder, which keeps those that it began with. A fork has its parent's."""
    folder = folder.parent_to_fork(config) or folder
    if folder.exists() and folder.record_dir.is_dir():
        return Record.read(folder.record_dir).before_training()
    model = config.get("init_from")
    earlier = record_of(Path(model), config["cache_dir"], config["data"].get("path")) if model else None
    return (earlier or Record()).inherited()


def count_seen(corpus: Corpus, may_hold_out_seen: bool, scratch: Scratch) -> dict[str, int]:
    """Return the keys of results.json that count held-out rows which training has seen in some way.

    A split that came with the data stays as it is, so it is refused if an earlier run learned much of it.
    """
    if (rows := corpus.hashes) is None:
        return {}
    splits, keys, counts = rows[SPLIT], rows.copy_keys(scratch), {}
    learned, read = (corpus.earlier.splits_of(rows, scratch, as_learned) for as_learned in (True, False))
    for split, name in ((VAL, "val"), (TEST, "test")):
        held_out = splits == split
        trained = (splits == TRAIN) & (keys != NO_COPIES)
        inherited = held_out & (learned & TRAINED > 0)
        counts[f"data/{name}_twins"] = count_shared(keys, trained, held_out & ~inherited, scratch) + inherited.sum()
        counts[f"data/{name}_text_seen"] = np.count_nonzero(read[held_out] & TRAINED)
        leaked = held_out & (
            learned == TRAINED
        )  # a twin that the earlier run held out too is part of the published data
        require(
            may_hold_out_seen or leaked.sum() <= _MOST_LEARNED * held_out.sum(),
            f"The run under init_from trained on {leaked.sum():,} of the {held_out.sum():,} {name} rows that come with "
            "this data, so their score would be too good. Start from a run that has not, or hold out other rows. "
            "data.hold_out_seen=true scores them anyway.",
        )
    return {key: int(count) for key, count in counts.items() if count}
