"""A mixture of tables. Each is read and split as a table of its own, then given the first one's names."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import astuple, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from runner.data.audio.faults import Faults
from runner.data.corpus import ID, WEIGHT, Columns, Corpus, Speech
from runner.data.files.columns import with_column
from runner.data.rows.cells import in_label_order
from runner.data.rows.splitting import COPY_OF_HELD_OUT
from runner.data.seen import NAME, NO_COPIES, SPLIT, UNIT, RowHashes
from runner.data.split import TEST, TRAIN, VAL
from runner.data.streams.mixture import MixedSource, Mixture, in_turns
from runner.data.streams.passes import TablePasses, text_bytes, with_source
from runner.errors import UsageError, require

AnySource = Any  # a `Source`, whose module imports this one to open its mixtures
_TABLES = ("train", "val", "test", "head")


def mix_tables(source: AnySource) -> Mixture:
    require(source.context.rows is None, "data= is one table, so it cannot be a mixture. Use data=table.")
    require(source.origin != "sample", "A mixture of tables has no built-in sample. Remove data.origin.")
    members = source.members()
    if exclusions := source.exclusions():
        exclusions.check_sources(members)
    corpora = {name: _open(member) for name, member in members.items()}
    corpora = _with_equal_weighting(_with_all_labels(corpora, listed=bool(source.labels)))
    _check_alike(corpora)
    first = next(iter(corpora.values()))
    renames: dict[str, dict[str, str]] = {
        name: source.sources[name].renames() if name in source.sources else {} for name in members
    }
    task, labels, positive = _merged_classes(source, corpora, renames)

    def aligned(name: str, rows: pa.Table) -> pa.Table:
        rows = with_names(rows, corpora[name].columns, first.columns, renames[name])
        ids = pc.utf8_replace_slice(rows[ID], 0, 0, f"{name}/")
        return with_source(with_column(rows, ID, ids), name)

    train, val, test, head = (
        {name: aligned(name, getattr(own, table)) for name, own in corpora.items()} for table in _TABLES
    )
    hashes = {name: _hashes(own, first.columns) for name, own in corpora.items()}
    keys = {}
    for name, own in hashes.items():
        rows = pa.concat_tables([train[name], val[name], test[name]])
        keys[name] = source.copy_keys(rows, first.columns, own, source.context.cache.scratch)
    parts, dropped, kept = [], Counter({COPY_OF_HELD_OUT: 0}), []
    for name, member in members.items():
        by_others = [keys[other][hashes[other][SPLIT] > TRAIN] for other in members if other != name]
        copies = np.isin(keys[name], np.concatenate([np.zeros(0, np.uint64), *by_others])) & (keys[name] != NO_COPIES)
        copies &= hashes[name][SPLIT] == TRAIN
        kept.append(hashes[name].table.filter(~copies))
        copies = copies[: len(train[name])]
        rows = train[name] = train[name].filter(~copies)
        require(len(rows) > 0, f"Source {name} has no rows to train on: another source holds them all out.")
        counts = Counter(corpora[name].dropped) + Counter({COPY_OF_HELD_OUT: int(copies.sum())})
        passes = TablePasses(rows, text_bytes(rows, first.columns.text))
        parts.append(
            MixedSource(name, member.weight, member.on_end, passes, len(rows), held_out=counts[COPY_OF_HELD_OUT])
        )
        dropped.update(counts)
    return Mixture(
        columns=first.columns,
        task=task,
        labels=labels,
        positive=positive,
        named_classes=first.named_classes,
        has_classes=first.has_classes,
        origin="hub" if any(corpus.origin == "hub" for corpus in corpora.values()) else "path",
        digest=xxhash.xxh3_64_hexdigest("".join(corpus.digest for corpus in corpora.values()).encode()),
        train=pa.concat_tables(train.values()),
        val=pa.concat_tables(val.values()),
        test=pa.concat_tables(test.values()),
        hashes=replace(next(iter(hashes.values())), table=_with_all_units(kept)),
        split_facts={f"{key}/{name}": value for name, own in corpora.items() for key, value in own.split_facts.items()},
        head=in_turns(list(head.values())),
        epoch_rows=source.epoch_rows or sum(part.size or 0 for part in parts if part.weight),
        dropped=dict(+dropped),
        target_scale=source.target_scale,
        class_weights=first.class_weights,
        speech=_speech_of_all([corpus.speech for corpus in corpora.values() if corpus.speech]),
        parts=parts,
        by_tokens=source.mix_by == "tokens",
        window_scale=source.window_scale,
    )


def with_names(rows: pa.Table, own: Columns, wanted: Columns, renames: Mapping[str, str]) -> pa.Table:
    """Return the rows under other names for their columns and classes.

    Columns are matched by name where both sides use the same names, and else by their order in the key.
    """
    columns: dict[str, pa.ChunkedArray] = {}
    for theirs, ours in zip(astuple(own), astuple(wanted), strict=True):
        columns |= {new: rows[old] for new, old in zip(ours, ours if {*ours} == {*theirs} else theirs, strict=True)}
    if renames:
        labels = columns[wanted.target[0]].to_pylist()
        columns[wanted.target[0]] = pa.array([renames.get(label, label) for label in labels], pa.large_string())
    others = sorted(set(rows.column_names) - {*own.used, *columns})
    return pa.table(columns | {name: rows[name] for name in others})


def hashes_with_names(hashes: RowHashes, own: Columns, wanted: Columns) -> RowHashes:
    table = with_names(hashes.table, replace(own, target=()), replace(wanted, target=()), {})
    return replace(hashes, table=table, text=wanted.text, audio=wanted.audio)


def _hashes(corpus: Corpus, columns: Columns) -> RowHashes:
    """Return the hashes of the training, validation and test rows, in that order, under the mixture's names."""
    assert corpus.hashes is not None
    order = np.concatenate([np.flatnonzero(corpus.hashes[SPLIT] == split) for split in (TRAIN, VAL, TEST)])
    hashes = hashes_with_names(corpus.hashes, corpus.columns, columns)
    return replace(hashes, table=hashes.table.take(order))


def _with_all_units(tables: list[pa.Table]) -> pa.Table:
    """Join the sources' hashes. If one has data.group, each row of the others is a group of its own."""
    if any(UNIT in table.column_names for table in tables):
        for number, table in enumerate(tables):
            units = table[UNIT if UNIT in table.column_names else NAME].to_numpy() + np.uint64(number)
            tables[number] = (
                with_column(table, UNIT, pa.array(units))
                if UNIT in table.column_names
                else table.append_column(UNIT, [units])
            )
    return pa.concat_tables(tables, promote_options="default")


def _open(member: AnySource) -> Corpus:
    """Open one source as a table. What concerns all sources, such as the positive class, is settled afterwards."""
    context, is_own = member.context, member.context.key == "data"
    with context.naming_the_source():
        return member.with_keys(
            name=member.name if is_own else f"{member.name}/{context.member}",
            how_to_get=member.how_to_get if is_own else "",
            origin=None if member.path else member.origin,
            fallback="error",
            positive=None,
            epoch_rows=None,
        ).open()


def _check_alike(corpora: dict[str, Corpus]) -> None:
    first_name, first = next(iter(corpora.items()))
    for name, corpus in corpora.items():
        if corpus.task != first.task and not (corpus.named_classes and first.named_classes):
            raise UsageError(f"Source {first_name} is {first.task} and source {name} {corpus.task}. Set data.task.")
        for role in fields(Columns):
            counts = [len(getattr(columns, role.name)) for columns in (first.columns, corpus.columns)]
            require(
                counts[0] == counts[1],
                f"data.sources.{name}.{role.name} must name as many columns as source {first_name}: {counts[0]}.",
            )
        if corpus.named_classes != first.named_classes:
            soft = first_name if corpus.named_classes else name
            raise UsageError(f"Source {soft} has soft labels. To mix it with others, set data.task=multilabel.")


def _merged_classes(
    source: AnySource, corpora: dict[str, Corpus], renames: dict[str, dict[str, str]]
) -> tuple[str, tuple[str, ...], str | None]:
    """Return the mixture's task, labels and positive class. Classes of the same name become one."""
    first, classes = next(iter(corpora.values())), {}
    for name, corpus in corpora.items():
        for label in renames[name]:
            require(
                corpus.named_classes and label in corpus.labels,
                f"data.sources.{name}.rename_labels: the source has no class '{label}'. Remove it.",
            )
        classes[name] = list(dict.fromkeys(renames[name].get(label, label) for label in corpus.labels))
    if not first.named_classes:
        require(source.positive is None, "data.positive cannot apply: the sources have no named classes. Remove it.")
        return first.task, first.labels, first.positive
    for name, own in classes.items():
        others = {label for other, names in classes.items() if other != name for label in names}
        require(
            not others or others & set(own),
            f"Source {name} has the classes {', '.join(own[:5])} and the others {', '.join(sorted(others)[:5])}. "
            f"Match them with data.sources.{name}.rename_labels, or keep them all by listing them in data.labels.",
        )
    return source.target_reader.merge_labels(list(classes.values()), source.target_keys(), first.labels)


def _speech_of_all(sources: list[Speech]) -> Speech | None:
    """Take the first source's settings, and count the unusable clips of all sources together."""
    if not sources:
        return None
    faults = [speech.faults for speech in sources]
    paths = {path for own in faults for path in own.paths}
    return replace(sources[0], faults=Faults(faults[0].share, sum(own.clips or 0 for own in faults), paths))


def _with_columns(corpus: Corpus, values: dict[str, float]) -> Corpus:
    """Add these columns where they are lacking, each with one value in every row."""
    splits = {split: getattr(corpus, split) for split in _TABLES}
    for split, rows in splits.items():
        for name in values.keys() - set(rows.column_names):
            splits[split] = splits[split].append_column(name, pa.repeat(values[name], len(rows)))
    return replace(corpus, **splits)


def _with_equal_weighting(corpora: dict[str, Corpus]) -> dict[str, Corpus]:
    """Give a weight of 1 to the rows of the other sources, if one source has row weights."""
    if not any(WEIGHT in corpus.train.column_names for corpus in corpora.values()):
        return corpora
    return {name: _with_columns(corpus, {WEIGHT: 1.0}) for name, corpus in corpora.items()}


def _with_all_labels(corpora: dict[str, Corpus], listed: bool) -> dict[str, Corpus]:
    """Give each source of label lists the labels of all sources. One that its lists never name is 0 in its rows."""
    if not any(corpus.from_lists for corpus in corpora.values()):
        return corpora
    column_of: dict[str, str] = {}
    for name, corpus in corpora.items():
        require(not corpus.named_classes, f"Source {name} has one label a row. Set data.label_separator for it.")
        for label, column in zip(corpus.labels, corpus.columns.target, strict=True):
            require(
                column_of.setdefault(label, column) == column,
                f"Source {name}: the label '{label}' is also the name of a column in use. Rename that column.",
            )
    labels = tuple(column_of if listed else in_label_order(set(column_of)))
    target = tuple(column_of[label] for label in labels)
    widened = {}
    for name, corpus in corpora.items():
        require(
            corpus.from_lists or set(corpus.labels) == set(labels),
            f"data.sources.{name}.target must name a column for each label of the other sources: {list(labels[:20])}.",
        )
        corpus = _with_columns(corpus, dict.fromkeys(target, 0.0))
        widened[name] = replace(corpus, labels=labels, columns=replace(corpus.columns, target=target))
    return widened
