"""The work of `audit`: the rows that a person should look at, and the columns that give the label away."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.config.compose import Composed
from runner.config.secrets import refuse_secrets
from runner.console import notice
from runner.data.corpus import ID
from runner.data.near_duplicates import Twins, find_twins
from runner.data.split import as_plain_text
from runner.data.words import LISTS
from runner.errors import require
from runner.launch.open_data import OpenData
from runner.launch.spec import RunSpec
from runner.tasks.label_noise import DOUBTFUL, doubt_labels
from runner.training.experiment import Prepared


class Issue(NamedTuple):
    """A line of issues.csv."""

    id: str
    split: str
    issue: str  # label, duplicate, conflict or leak
    score: float
    label: str
    suggested: str
    twin: str
    text: str


@dataclass(frozen=True)
class Audit:
    issues: list[Issue]  # the worst first
    rows: int
    judges_labels: bool
    giveaways: dict[str, float]  # for each such column, the share of the target's variance that it explains alone


def audit(composed: Composed, every_row: bool) -> Audit:
    """With `every_row`, each training row gets a `label` line, however sound its label looks."""
    refuse_secrets(composed.config)
    spec, corpus = OpenData().open(RunSpec.build(composed))
    require(not corpus.streamed, "audit needs all rows at once, and this data is streamed. Read it with data=table.")
    require(not corpus.columns.audio, "audit reads texts, categories and numbers, and cannot judge clips.")
    if unused := sorted(key for key in composed.given if key.startswith(("model.", "optim.", "trainer."))):
        notice(f"The audit fits linear models of its own, so these keys change nothing: {', '.join(unused)}.")
    with Prepared(spec.experiment, corpus) as prepared:
        task, corpus = spec.experiment.make_task(prepared.encoding), prepared.corpus
    tables = {"train": corpus.train, "val": corpus.val, "test": corpus.test}
    rows, training_rows = pa.concat_tables(tables.values()), len(corpus.train)
    twins = find_twins(rows, corpus.columns)
    choices = task.label_choices(rows)
    doubts = choices and doubt_labels(choices, twins.clusters(), training_rows)
    require(doubts or not every_row, f"--all cannot apply: the labels of a {corpus.task} task are not judged.")

    ids, texts = rows[ID].to_pylist(), _joined(rows, corpus.columns.text or corpus.columns.inputs)
    splits = [name for name, table in tables.items() for _ in range(len(table))]
    labels = doubts.labels if doubts else _joined(rows, corpus.columns.target)

    def line(row: int, issue: str, score: float, suggested: str = "", twin: str = "") -> Issue:
        return Issue(ids[row], splits[row], issue, float(f"{score:.6g}"), labels[row], suggested, twin, texts[row])

    issues = [
        line(row, issue, similarity, twin=ids[twin])
        for row, issue, similarity, twin in _twin_issues(twins, labels, training_rows)
    ]
    if doubts:
        listed = (doubts.scores >= DOUBTFUL) | (every_row & (np.arange(len(rows)) < training_rows))
        issues += [
            line(row, "label", doubts.scores[row], doubts.suggested[row]) for row in np.flatnonzero(listed).tolist()
        ]
    issues.sort(key=lambda issue: -issue.score)
    return Audit(issues, len(rows), doubts is not None, task.giveaway_columns(corpus.train))


def _twin_issues(twins: Twins, labels: Sequence[str], training_rows: int) -> Iterator[tuple[int, str, float, int]]:
    """Yield (row, issue, similarity, twin), once for each row and issue, with its nearest twin.

    The first of several copies is no duplicate, so excluding all that are listed keeps one.
    """
    listed = set()
    for pair in np.argsort(-twins.similarity, kind="stable"):
        earlier, later = int(twins.earlier[pair]), int(twins.later[pair])
        found = [(later, "leak", earlier)] if earlier < training_rows <= later else []
        if labels[earlier] != labels[later]:
            found += [(later, "conflict", earlier), (earlier, "conflict", later)]
        elif not found:
            found = [(later, "duplicate", earlier)]
        for row, issue, twin in found:
            if (row, issue) not in listed:
                listed.add((row, issue))
                yield row, issue, twins.similarity[pair], twin


def _joined(rows: pa.Table, names: Sequence[str]) -> list[str]:
    """Write these columns as one cell for each row. A list of words becomes a sentence."""
    columns = [
        pc.binary_join(column, pa.scalar(" ", pa.large_string())) if column.type == LISTS else as_plain_text(column)
        for column in rows.select(names).columns
    ]
    return [" | ".join(cells) for cells in zip(*(each.to_pylist() for each in columns), strict=True)] or [""] * len(
        rows
    )
