"""The work of `inspect`: what the model would be fed in an epoch, found by running the pipeline that training uses."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from runner.config.compose import Composed
from runner.config.secrets import refuse_secrets
from runner.data.batch import Batch
from runner.data.epoch import Slot, Window, steps_from
from runner.data.items import Tokens
from runner.data.padding import Bucketed, Fixed, Longest, Packed, Padding
from runner.data.padding.steps import count_positions, padding_shares, plan_steps
from runner.data.seeds import Purpose, generator
from runner.errors import UsageError, require
from runner.launch.open_data import OpenData
from runner.launch.spec import RunSpec
from runner.training.experiment import Prepared

_STRATEGIES = {"fixed": Fixed, "longest": Longest, "bucketed": Bucketed, "packed": Packed}


@dataclass
class Survey:
    items: list[Any] = field(default_factory=list)
    batch: Batch | None = None
    steps: int = 0
    rank_positions: int = 0  # what the ranks could work through, if none had to wait for the slowest of its step
    counts: Counter[str] = field(default_factory=Counter)
    by_strategy: dict[str, Counter[str]] = field(default_factory=dict)
    lengths: dict[str, Counter[int]] = field(default_factory=dict)
    labels: Counter[str] = field(default_factory=Counter)
    report: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Inspection:
    facts: dict[str, Any]  # what `inspect --json` prints
    survey: Survey
    prepared: Prepared

    def first_batch(self) -> Batch | None:
        """Return the epoch's first batch as the model gets it. Batch transforms need torch, which is slow to import."""
        batch = self.survey.batch
        if batch is not None and batch.position.step.window.stage.batch_transforms:
            return self.prepared.pipeline.transform_batch(batch.tensors())
        return batch


@contextmanager
def inspecting(composed: Composed, epoch: int, rows: int) -> Iterator[Inspection]:
    """Go through one epoch, and keep `rows` of its rows and items. The data stays open within the block."""
    refuse_secrets(composed.config)
    spec, corpus = OpenData().open(RunSpec.build(composed))
    if epochs := spec.experiment.epochs(corpus):
        spec.experiment.refresh.within(max(epochs, epoch + 1))
    with Prepared(spec.experiment, corpus) as prepared:
        survey = _survey(prepared, epoch, rows)
        yield Inspection(_facts(prepared, survey, epoch, rows), survey, prepared)


def _facts(prepared: Prepared, survey: Survey, epoch: int, rows: int) -> dict[str, Any]:
    corpus = prepared.corpus
    return {
        **corpus.facts(),
        **padding_shares(survey.counts),
        "task": corpus.task,
        "labels": list(prepared.encoding.target.labels),
        "epoch": epoch,
        "epoch/items": survey.counts["items"],
        "epoch/tokens": survey.counts["real_tokens"],
        "epoch/steps": survey.steps,
        "epoch/idle_share": 1 - survey.counts["positions"] / survey.rank_positions if survey.rank_positions else 0.0,
        "epoch/depends_on_training": not prepared.pipeline.refresh.is_known_in_advance(epoch),
        "feedback": prepared.pipeline.refresh.depends_on_training,
        **survey.report,
        "label_counts": dict(survey.labels),
        "strategies": {name: padding_shares(counts) for name, counts in survey.by_strategy.items()},
        **_tokenizer_facts(prepared),
        **{key: value for field in prepared.encoding.fields for key, value in field.facts().items()},
        "rows": corpus.head.select(corpus.columns.used).slice(0, rows).to_pylist(),
        "items": survey.items[:rows],
    }


def _survey(prepared: Prepared, epoch: int, items_wanted: int) -> Survey:
    pipeline, survey, latest = prepared.pipeline, Survey(), None
    pipeline.epochs = epoch + 1
    ranks = pipeline.batches_a_step // prepared.experiment.trainer.accumulate_grad_batches
    start = pipeline.start_of(epoch)
    for step in steps_from(start, pipeline.windows(start)):
        window = step.window
        survey.steps += 1
        survey.counts += step.counts()
        positions = np.array([plan.positions if plan.weight else 0 for plan in step.batches])
        survey.rank_positions += ranks * int(positions.reshape(-1, ranks).sum(axis=0).max())
        survey.report |= step.report
        survey.batch = survey.batch or pipeline.pad(Slot(step, 0))
        for plan in step.batches:
            if plan.weight and len(survey.items) < items_wanted:
                survey.items += prepared.encoding.describe(window.table.take(window.items.rows[plan.items]))
        if window is not latest:
            _add_window(survey, prepared, latest := window)
    require(survey.steps, f"The data runs out before epoch {epoch}.")
    return survey


def _add_window(survey: Survey, prepared: Prepared, window: Window) -> None:
    for name, column in window.items.sequences.items():
        survey.lengths.setdefault(name, Counter()).update(column.lengths.tolist())
    survey.labels.update(prepared.encoding.target.count_labels(window.table))
    own = window.stage.padding
    for name, strategy in _STRATEGIES.items():
        try:
            shared = {key.name: getattr(own, key.name) for key in fields(Padding)}
            padding = own if type(own) is strategy else prepared.encoding.fit_padding(strategy(**shared))
        except UsageError:  # it cannot apply to this data
            continue
        rng = generator(prepared.experiment.seed, Purpose.PLAN, window.epoch, window.index)
        batches = [step[0] for step in plan_steps(padding, window.lengths, 1, rng)]
        counts = count_positions(batches, window.lengths, padding, window.items.lost)
        survey.by_strategy.setdefault(name, Counter()).update(counts)


def _tokenizer_facts(prepared: Prepared) -> dict[str, Any]:
    """Describe the vocabulary.

    The unknown share is of held-out rows: on training rows, the vocabulary would flatter itself.
    """
    tokenizer = prepared.encoding.tokenizer
    items = (prepared.plain_val if len(prepared.corpus.val) else prepared.test).items
    columns = [column for column in items.sequences.values() if isinstance(column, Tokens)]
    if items.target is not None:
        columns += items.target.own_sequences
    if not columns:
        return {}
    ids = np.concatenate([column.flat() for column in columns])
    unknown_share = float((ids == tokenizer.unknown_id).mean()) if len(ids) else None
    return {"tokenizer/vocab_size": tokenizer.size, "tokenizer/unknown_share": unknown_share}
