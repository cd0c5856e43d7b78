"""The pipeline. An epoch's batches are a pure function of (config, seed, epoch), and for a stream of its cursor:

    window of rows -> transforms -> encode -> plan -> pad -> batch transforms

Where a refresh asks for what training has found, that feedback is an input too, and is saved in checkpoints. So are
the items of a refresh that runs the model, whose weights move on.

Every rank works out the same steps, and pads only its own batches of each. The work on a stream's rows is shared
out among the ranks (see distributed.py).
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from runner.data.background import Workers
from runner.data.batch import Batch
from runner.data.cache import Cache
from runner.data.corpus import ROW, Corpus, RowWindow, WindowRequest
from runner.data.distributed import Exchange, SharedWork
from runner.data.encoding import Encoding
from runner.data.feedback import ADDED, Feedback
from runner.data.items import Items
from runner.data.padding import BatchPlan
from runner.data.padding.collate import collate
from runner.data.padding.steps import count_positions, evened, plan_steps, without_fillers
from runner.data.refresh import Refresh, Stage
from runner.data.seeds import Purpose, generator, integer_seed
from runner.data.streams.mixture import Mixture
from runner.data.transforms.apply import Transform, apply_transforms
from runner.data.window_size import window_scale
from runner.errors import require


@dataclass(frozen=True)
class Position:
    """Where a run stands. Plain values, saved in checkpoints."""

    epoch: int = 0
    window: int = 0
    steps: int = 0  # done in this window
    cursor: Any = None  # the source's, at the start of this window
    epoch_steps: int = 0  # done in this epoch


@dataclass
class Window:
    epoch: int
    index: int
    cursor: Any
    source: RowWindow
    stage: Stage
    table: pa.Table  # the items before encoding; `items.rows` points into it
    encoded: Items  # one for each row of `table`, before the stage's limits split or drop any
    items: Items
    steps: list[list[BatchPlan]]
    progress: np.ndarray  # [steps + 1]: progress/epoch before the first step and after each
    row_numbers: np.ndarray | None = None  # if losses are kept: the corpus's number of each row of `table`

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.items.lengths

    @cached_property
    def fingerprint(self) -> int:
        """Ranks compare it, since each plans alone and only equal lengths give equal plans."""
        return xxhash.xxh32_intdigest(self.lengths.tobytes(), len(self.steps))


@dataclass(frozen=True)
class Step:
    """One optimizer step, over all ranks."""

    window: Window
    number: int  # in the window
    epoch_step: int  # in the epoch, from 1
    progress_before: float
    progress: float
    after: Position
    report: Mapping[str, float] = field(default_factory=dict)  # the source's, if the step ends a window

    @property
    def ends_epoch(self) -> bool:
        return self.after.epoch > self.window.epoch

    @property
    def batches(self) -> list[BatchPlan]:
        return self.window.steps[self.number]

    def counts(self) -> Counter[str]:
        return count_positions(self.batches, self.window.lengths, self.window.stage.padding, self.window.items.lost)


@dataclass(frozen=True)
class Slot:
    """A batch's place in its step."""

    step: Step
    index: int

    @property
    def key(self) -> tuple[int, int]:
        """(epoch, the batch's number in it over all ranks): what its random choices are seeded by."""
        return self.step.window.epoch, (self.step.epoch_step - 1) * len(self.step.batches) + self.index


@dataclass
class Pipeline:
    corpus: Corpus
    encoding: Encoding
    refresh: Refresh
    cache: Cache
    workers: Workers
    seed: int
    epochs: int
    batches_a_step: int = 1  # ranks x accumulation
    planned_a_step: int | None = None  # if the run began with fewer, which its ranks now cannot share evenly
    feedback: Feedback = field(default_factory=Feedback)  # as of the start of the epoch that is being trained
    refresh_feedback: Feedback = field(default_factory=Feedback)  # as of the latest refresh, whose items stay
    from_model: dict[tuple[int, ...], pa.Table] | None = None  # what `ask_model` gave; None where there is no model
    _shared: SharedWork | None = None
    _scales: dict[tuple[int, int], int] = field(default_factory=dict)  # by the stage's epoch and batches_a_step
    _drawn: tuple[Any, pa.Table, Items] | None = None  # the latest transformed window, kept until the next refresh

    @cached_property
    def precomputed(self) -> list[Any]:
        """The slow part of encoding all of `corpus.train`, which is done once and mapped from the cache."""
        return self.encoding.precompute(self.corpus.train, self.cache)

    @property
    def offered(self) -> dict[str, Any]:
        """What a batch transform is handed if it has a parameter of that name."""
        return {"columns": self.corpus.columns, "task": self.corpus.task, "tokenizer": self.encoding.tokenizer}

    def share_work(self, exchange: Exchange) -> None:
        """Build a stream's windows together with the other ranks, which from now on must ask for the same ones."""
        self._shared = SharedWork(exchange, self.workers, self.encoding)

    def window(self, epoch: int, index: int, cursor: Any) -> Window:
        stage, transforms, draw = self.refresh.stage(epoch), self._transforms(epoch), self.refresh.draw(epoch)
        source = self._rows(epoch, index, cursor)
        workers, encode = self._shared or self.workers, (self._shared or self.encoding).encode
        numbers = _numbers(source)
        if transforms:
            key = self._key(epoch, source)
            if self._drawn is None or self._drawn[0] != key:
                made = self.from_model if stage.runs_model else None
                table = self._transformed(epoch, source, workers) if made is None else made[key]
                self._drawn = key, table, encode(table)
            _, table, items = self._drawn
        elif source.places is not None:
            table, items = source.rows, self.encoding.encode_part(source.rows, self.precomputed, source.places)
        else:
            table, items = source.rows, encode(source.rows)
        encoded = replace(items, seed=integer_seed(self.seed, Purpose.FIELDS, draw))
        items = self.encoding.apply_limits(encoded, stage.padding)
        rng = generator(self.seed, Purpose.PLAN, epoch, index)
        steps = plan_steps(stage.padding, items.lengths, self.planned_a_step or self.batches_a_step, rng)
        origins = table[ROW].to_numpy() if transforms else np.arange(len(table))
        source_rows = np.where(origins == ADDED, len(source.rows) + np.arange(len(table)), origins)[items.rows]
        sizes = items.lengths.sum(axis=1) if stage.padding.packs else np.ones(len(items))
        progress = epoch + source.start + (source.end - source.start) * _share_done(steps, source_rows, sizes)
        if self.planned_a_step:  # each step keeps its rows, in more batches
            steps = [without_fillers(evened(step, self.batches_a_step)) for step in steps]
        window = Window(epoch, index, cursor, source, stage, table, encoded, items, steps, progress)
        if numbers is not None and self.refresh.asks_for("loss"):
            window.row_numbers = np.where(origins == ADDED, ADDED, numbers[origins])
        return window

    def ask_model(self, start: Position, model: Any) -> dict[tuple[int, ...], pa.Table]:
        """Return the transformed windows of the epoch from `start` on, and make those that `from_model` lacks.

        They are all made now, and by this rank alone, since the weights are those of the refresh only until a step.
        """
        alone, earlier = replace(self, _shared=None), self.from_model or {}
        made, cursor = dict(earlier) if start.epoch_steps else {}, start.cursor
        for index in itertools.count(start.window):
            source = alone._rows(start.epoch, index, cursor)
            key, cursor = self._key(start.epoch, source), source.cursor_after
            made[key] = earlier[key] if key in earlier else self._transformed(start.epoch, source, self.workers, model)
            if source.end == 1:
                break
        return made

    def _key(self, epoch: int, source: RowWindow) -> tuple[int, ...]:
        """Return what is equal for windows whose transforms give equal items."""
        return self.refresh.latest(epoch), *source.identity

    def _transformed(self, epoch: int, source: RowWindow, workers: Workers, model: Any = None) -> pa.Table:
        feedback = replace(self.feedback_for(epoch, _numbers(source)), model=model)
        seeds = self.seed, self.refresh.draw(epoch), *source.identity
        return apply_transforms(self._transforms(epoch), source.rows, self.corpus, workers, *seeds, feedback=feedback)

    def feedback_for(self, epoch: int, rows: np.ndarray | None = None) -> Feedback:
        """Return what this epoch's transforms are told, with the losses of the training rows of these numbers."""
        known = self.refresh_feedback
        losses = None if rows is None or known.losses is None else known.losses[rows]
        return Feedback(self.refresh.latest(epoch), known.scores, losses)

    def windows(self, start: Position) -> Iterator[Window]:
        """Yield the windows from the one that `start` is in to the last of the run, each when it is asked for."""
        epoch, index, cursor = start.epoch, start.window, start.cursor
        while epoch < self.epochs:
            window = self.window(epoch, index, cursor)
            yield window
            cursor = window.source.cursor_after
            epoch, index = (epoch + 1, 0) if window.source.end == 1 else (epoch, index + 1)

    def start_of(self, epoch: int) -> Position:
        """Reads the rows of the epochs before, since a stream's cursor depends on them, but does nothing with them."""
        current, index, cursor = 0, 0, None
        while current < epoch:
            source = self._rows(current, index, cursor)
            cursor = source.cursor_after
            if source.end == 1:
                current, index = current + 1, 0
            else:
                index += 1
        return Position(epoch, cursor=cursor)

    def pad(self, slot: Slot) -> Batch:
        window = slot.step.window
        return replace(collate(window.items, slot.step.batches[slot.index], window.stage.padding), position=slot)

    def transform_batch(self, batch: Batch) -> Batch:
        """Apply the last stage of transforms, which works on tensors."""
        slot: Slot = batch.position
        for number, transform in enumerate(slot.step.window.stage.batch_transforms):
            rng = generator(self.seed, Purpose.BATCH_TRANSFORM, *slot.key, number)
            feedback = Feedback(slot.step.window.epoch, self.feedback.scores)
            batch = replace(transform(batch, slot.key[1], rng, feedback, **self.offered), position=slot)
        return batch

    def _transforms(self, epoch: int) -> Sequence[Transform]:
        return self.refresh.stage(epoch).transforms if "train" in self.refresh.splits else ()

    def _rows(self, epoch: int, index: int, cursor: Any) -> RowWindow:
        draw = self.refresh.draw(epoch) if self._transforms(epoch) else epoch
        changes, weights = self.refresh.stage(epoch).data, self._source_weights(epoch)
        if weights:
            changes = {**changes, "sources": {name: {"weight": weight} for name, weight in weights.items()}}
        request = WindowRequest(self.seed, epoch, index, draw, cursor, changes, self._count_tokens, self._scale(epoch))
        source = self._shared.read(self.corpus.window, request) if self._shared else self.corpus.window(request)
        shares = {f"source/{name}/weight": weight / sum(weights.values()) for name, weight in weights.items()}
        return replace(source, report={**source.report, **shares})

    def _source_weights(self, epoch: int) -> dict[str, float]:
        """Return what refresh.source_weights makes of a mixture's weights, or nothing if it is not set."""
        stage = self.refresh.stage(epoch)
        if stage.source_weights is None or not isinstance(self.corpus, Mixture):
            return {}
        sizes = self.corpus.row_counts() if "loss" in stage.source_weights.asks else {}
        return stage.source_weights(self.corpus.weights(stage.data), replace(self.feedback, epoch=epoch), sizes)

    def _scale(self, epoch: int) -> int:
        if not isinstance(self.corpus, Mixture):
            return 1
        if self.corpus.window_scale:
            return self.corpus.window_scale
        stage = self.refresh.stage(epoch)
        key = stage.epoch, self.planned_a_step or self.batches_a_step
        if key not in self._scales:
            self._scales[key] = window_scale(self.corpus, self.encoding, stage.padding, key[1])
        return self._scales[key]

    def _count_tokens(self, rows: pa.Table) -> np.ndarray:
        return self.encoding.encode(rows).lengths.sum(axis=1)


def _numbers(source: RowWindow) -> np.ndarray | None:
    return source.places if source.numbers is None else source.numbers


def _share_done(steps: list[list[BatchPlan]], source_rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the share of the window that is done before the first step and after each, from 0 to 1.

    A row's items share its weight by size, and the weight of rows without items is spread over all.
    """
    weights = sizes / np.bincount(source_rows, weights=sizes)[source_rows]
    done = np.cumsum([0.0, *(sum(weights[batch.items].sum() * batch.weight for batch in step) for step in steps)])
    return done / (done[-1] or 1)


def steps_from(start: Position, windows: Iterator[Window]) -> Iterator[Step]:
    """Yield the steps after `start`, given `Pipeline.windows(start)`. They end early if a stream runs out."""
    window, skip, epoch_steps = next(windows, None), start.steps, start.epoch_steps
    while window is not None:
        following: Window | None = None
        if not window.steps and window.source.end == 1 and not epoch_steps:
            require(
                not len(window.source.rows) and not window.index,
                f"The transforms leave no items in epoch {window.epoch}. Loosen the filters in refresh, and "
                "see that your own functions return the row.",
            )
            return
        for number in range(skip, len(window.steps)):
            epoch_steps += 1
            progress, report = float(window.progress[number + 1]), {}
            after = Position(window.epoch, window.index, number + 1, window.cursor, epoch_steps)
            if number + 1 == len(window.steps):
                # Whether this step ends the epoch shows only past any windows that have no items.
                last = window
                while last.source.end < 1 and not (following := next(windows)).steps:
                    last, following = following, None
                report = dict(last.source.report)
                if following is None:
                    progress, after = window.epoch + 1.0, Position(window.epoch + 1, cursor=last.source.cursor_after)
                else:
                    after = Position(window.epoch, following.index, 0, following.cursor, epoch_steps)
            yield Step(window, number, epoch_steps, float(window.progress[number]), progress, after, report)
            epoch_steps = after.epoch_steps
        window, skip = following or next(windows, None), 0
