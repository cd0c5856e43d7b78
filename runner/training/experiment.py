"""One job's parts, built from its config, and the data made ready for them. No torch until a model is asked for."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from runner.data.background import Workers
from runner.data.cache import Cache
from runner.data.corpus import ROW, Corpus
from runner.data.encoding import Encoding
from runner.data.epoch import Pipeline
from runner.data.fields.base import Fitting
from runner.data.fields.needs import ModelNeeds
from runner.data.fields.target import TargetField
from runner.data.held_out import HeldOut
from runner.data.padding import Padding
from runner.data.padding.base import NO_LIMIT
from runner.data.prepare import check_feedback, drop_unusable_rows, fit_encoding, fit_stages
from runner.data.refresh import Refresh
from runner.data.tokenizers.base import Tokenizer
from runner.data.transforms.apply import apply_transforms
from runner.errors import require
from runner.models.sizes import Sizes
from runner.training.loggers import Loggers
from runner.training.loop.optim import Optim
from runner.training.objectives import Objective
from runner.training.settings import Checkpointing, Monitor, TrainerSettings

_DEV_RUN_ROWS = 32  # of each held-out split, for each step of trainer.fast_dev_run


class Source(Protocol):
    def open(self) -> Corpus: ...


@dataclass(kw_only=True)
class Experiment:
    seed: int
    cache: Cache
    source: Source
    tokenizer: Tokenizer
    fit_fraction: float
    refresh: Refresh
    eval_padding: Padding
    make_task: Callable[[Encoding], Any]
    make_model: Callable[[Sizes], Any]
    make_callbacks: Callable[[], list[Any]]
    make_strategy: Callable[[], Any]  # gives None for the default one
    model_needs: ModelNeeds
    target_field: Callable[[str], type[TargetField]]  # for the kind of task that the data turns out to have
    optim: Optim
    trainer: TrainerSettings
    monitor: Monitor
    checkpoint: Checkpointing
    logger: Loggers
    objective: Objective | None = None  # None: the task's loss
    earlier_encoding: Callable[[], Encoding] | None = None  # of the run that init_from names

    def epochs(self, corpus: Corpus) -> int:
        batch_size, labels_a_row = (
            self.refresh.stages[0].padding.batch_size,
            self.target_field(corpus.task).labels_a_row,
        )
        return self.trainer.epochs(corpus.epoch_rows, len(corpus.labels), batch_size, labels_a_row)


class Prepared:
    """A context manager: leaving it stops the worker processes. `fitted` is a resumed run's saved encoding."""

    def __init__(self, experiment: Experiment, corpus: Corpus, fitted: Path | None = None) -> None:
        settings = experiment.trainer
        if rows := settings.fast_dev_run * _DEV_RUN_ROWS:
            corpus = copy.copy(corpus)  # a sweep's other jobs may share it
            corpus.val, corpus.test = corpus.val.slice(0, rows), corpus.test.slice(0, rows)
        self.experiment, self.corpus = experiment, corpus
        self.epochs = experiment.epochs(corpus)
        refresh = experiment.refresh.within(self.epochs) if self.epochs else experiment.refresh
        require(
            len(corpus.val) or "val" not in refresh.splits,
            "refresh.splits names val, and there are no validation rows. Set refresh.splits=[train].",
        )
        self.workers = Workers(refresh.workers)
        try:
            if fitted is None:
                earlier = experiment.earlier_encoding() if experiment.earlier_encoding else None
                fitting = Fitting(corpus, experiment.model_needs, experiment.tokenizer, experiment.cache, earlier)
                target_field = experiment.target_field(corpus.task)
                self.encoding = fit_encoding(target_field, fitting, refresh, self.workers, experiment.fit_fraction)
            else:
                self.encoding = Encoding.load(fitted, experiment.tokenizer)
            self.eval_padding = self.encoding.fit_padding(experiment.eval_padding)
            batches_a_step = settings.ranks * settings.batches_a_rank
            refresh = fit_stages(refresh, corpus, self.encoding)
            check_feedback(refresh, corpus, self.epochs)
            self.corpus = corpus = drop_unusable_rows(corpus, self.encoding, refresh)
        except BaseException:
            self.__exit__()
            raise
        self.pipeline = Pipeline(
            corpus, self.encoding, refresh, experiment.cache, self.workers, experiment.seed, self.epochs, batches_a_step
        )
        if batches_a_step != settings.batches_a_step:
            self.pipeline.planned_a_step = settings.batches_a_step
        self._redrawn_val: tuple[Any, HeldOut] | None = None

    def __enter__(self) -> "Prepared":
        return self

    def __exit__(self, *error: object) -> None:
        self.workers.close()
        self.experiment.tokenizer.close()

    def encode(self) -> None:
        """Fill the cache now, so that this counts as preparing and not as training."""
        refresh = self.pipeline.refresh
        plain = "train" not in refresh.splits or any(not stage.transforms for stage in refresh.reachable)
        if plain and self.epochs and not self.corpus.streamed:
            _ = self.pipeline.precomputed
        _ = self.plain_val, self.test

    @cached_property
    def test(self) -> HeldOut:
        return HeldOut.of(self.corpus.test, self.encoding, self.eval_padding, self.experiment.cache)

    @cached_property
    def plain_val(self) -> HeldOut:
        return HeldOut.of(self.corpus.val, self.encoding, self.eval_padding, self.experiment.cache)

    def val(self, epoch: int) -> HeldOut:
        refresh = self.pipeline.refresh
        transforms, draw = refresh.stage(epoch).transforms, refresh.draw(epoch)
        if "val" not in refresh.splits or not transforms:
            return self.plain_val
        feedback = self.pipeline.feedback_for(epoch)
        if self._redrawn_val is None or self._redrawn_val[0] != (transforms, draw, feedback):
            # Drawn with a constant seed, so that runs over seeds are scored on the same items.
            table = apply_transforms(transforms, self.corpus.val, self.corpus, self.workers, 0, draw, feedback=feedback)
            require(len(table), f"The transforms leave no validation items in epoch {epoch}. Loosen the filters.")
            self._redrawn_val = (
                (transforms, draw, feedback),
                HeldOut.of(table.drop_columns(ROW), self.encoding, self.eval_padding),
            )
        return self._redrawn_val[1]

    def first_items(self) -> pa.Table:
        """Return all training rows as the first stage's transforms leave them, since those may drop or relabel some."""
        refresh = self.pipeline.refresh
        transforms = refresh.stage(0).transforms if "train" in refresh.splits else ()
        items = apply_transforms(transforms, self.corpus.train, self.corpus, self.workers, self.experiment.seed, 0)
        return items.drop_columns(ROW)

    @property
    def paddings(self) -> list[Padding]:
        return [*(stage.padding for stage in self.pipeline.refresh.stages), self.eval_padding]

    def sizes(self, task: Any) -> Sizes:
        widest = max(int(padding.rounded(padding.limits).max(initial=0)) for padding in self.paddings)
        packed = any(padding.packs for padding in self.paddings)
        bounded = widest < NO_LIMIT and self.eval_padding.truncates
        return Sizes(self.encoding, task.num_outputs, task.per_step, task.causal, widest if bounded else None, packed)
