"""What happens once, before the first epoch: fit, and check every stage against what was fitted."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from runner.console import notice
from runner.data.background import Workers
from runner.data.corpus import Corpus, take_rising
from runner.data.encoding import Encoding
from runner.data.feedback import FROM_TRAINING, Feedback
from runner.data.fields.base import Fitting
from runner.data.fields.pair import PairField
from runner.data.fields.target import TargetField
from runner.data.refresh import Refresh
from runner.data.seeds import Purpose, generator
from runner.data.streams.mixture import Mixture
from runner.data.transforms.apply import try_transforms
from runner.errors import UsageError, require

_ROWS_TO_AUGMENT = 5000


def _fitting_rows(corpus: Corpus, count: int) -> pa.Table:
    """Draw the rows to fit on, by a constant seed: one vocabulary serves every `seed`. Fewer rows are a subset."""
    if count >= len(corpus.train):
        return corpus.train
    return take_rising(corpus.train, np.sort(generator(0, Purpose.FIT_SUBSET).permutation(len(corpus.train))[:count]))


def fit_encoding(
    target_field: type[TargetField], fitting: Fitting, refresh: Refresh, workers: Workers, fraction: float
) -> Encoding:
    corpus = fitting.corpus
    count = max(1, round(fraction * len(corpus.train)))
    augmented = _augmented_samples(corpus, min(count, _ROWS_TO_AUGMENT), refresh, workers)
    encoding = Encoding.fit(target_field, fitting, _fitting_rows(corpus, count), augmented)
    require(
        not corpus.columns.pair or any(isinstance(field, PairField) for field in encoding.inputs),
        f"data.pair cannot apply to a {corpus.task} task. Name the columns under data.text.",
    )
    return encoding


def _augmented_samples(corpus: Corpus, count: int, refresh: Refresh, workers: Workers) -> list[pa.Table]:
    """Return what each stage's transforms make of some training rows.

    The vocabulary is fitted on these too (randomised SMILES have ring digits that canonical ones lack), and a
    transform that cannot run fails here, not in epoch 40.
    """
    distinct = []
    for stage in refresh.reachable:
        if stage.transforms and stage.transforms not in distinct:
            distinct.append(stage.transforms)
    if not distinct:
        return []
    rows = _fitting_rows(corpus, count)
    return [try_transforms(transforms, rows, corpus, workers) for transforms in distinct]


def fit_stages(refresh: Refresh, corpus: Corpus, encoding: Encoding) -> Refresh:
    for stage in refresh.stages:
        corpus.check_changes(stage.data)
        same_rows = corpus.whole_epochs and not stage.data.get("epoch_rows")
        require(
            same_rows or stage.every_n_epochs <= 1 or not stage.transforms or "train" not in refresh.splits,
            "refresh.every_n_epochs cannot apply: with data.epoch_rows, a stream or a mixture, each epoch has other "
            "rows, which are transformed as they come. Set it to 1.",
        )
    stages = [replace(stage, padding=encoding.fit_padding(stage.padding)) for stage in refresh.stages]
    return replace(refresh, stages=stages)


def check_feedback(refresh: Refresh, corpus: Corpus, epochs: int) -> None:
    """Refuse a refresh that asks for feedback which this data cannot give, and try its source weights."""
    require(
        len(corpus.val) or not (refresh.asks_for("scores") or any(stage.plateau for stage in refresh.stages)),
        f"There are no validation rows, and {' and '.join(refresh.depends_on_training)}. Set data.val_size above 0.",
    )
    sizes = corpus.row_counts() if refresh.asks_for("loss") else {}
    for stage in refresh.reachable:
        if stage.source_weights is None:
            continue
        if not isinstance(corpus, Mixture) or len(corpus.parts) < 2:
            raise UsageError(
                "refresh.source_weights cannot apply: the data has one source. Add others under data.sources, with "
                "data=mix or data=text."
            )
        stage.source_weights(corpus.weights(stage.data), Feedback(), sizes)
    if epochs == 1 and (reasons := refresh.needs(*FROM_TRAINING)):  # the model is there before the first epoch too
        notice(
            f"Warning: {' and '.join(reasons)}, but feedback comes between epochs and the run has "
            "one. Raise trainer.max_epochs; data.epoch_rows makes the epochs shorter."
        )
    if epochs > 1 and not any(stage.plateau for stage in refresh.stages):  # a plateau may bring a refresh at any epoch
        _tell_of_feedback_that_never_comes(refresh, epochs)


def _tell_of_feedback_that_never_comes(refresh: Refresh, epochs: int) -> None:
    """Only the first stage's transforms can miss it, since those of a later one are drawn when it starts."""
    for transform in refresh.stage(0).transforms:
        asked = [name for name in transform.asks if name in FROM_TRAINING]
        refreshes = filter(refresh.refreshes_at, range(1, epochs))
        if asked and not any(transform in refresh.stage(epoch).transforms for epoch in refreshes):
            notice(
                f"Warning: {transform.name} asks for `{asked[0]}`, but in this run it is drawn only before training. "
                "Lower refresh.every_n_epochs, or let it run for more epochs."
            )


def drop_unusable_rows(corpus: Corpus, encoding: Encoding, refresh: Refresh) -> Corpus:
    """Drop the training rows that fit no stage's padding, such as clips over the limit, and count them by reason."""
    paddings = [stage.padding for stage in refresh.stages]
    for field in encoding.fields:
        for_reason = field.unusable_rows(corpus, encoding.encode, paddings)
        if not any(unusable.any() for unusable in for_reason.values()):
            continue
        kept, dropped = np.ones(len(corpus.train), dtype=bool), Counter(corpus.dropped)
        for reason, unusable in for_reason.items():
            dropped[reason] += int((unusable & kept).sum())
            kept &= ~unusable
        train = corpus.train.filter(kept)
        epoch_rows = len(train) if corpus.whole_epochs else corpus.epoch_rows
        corpus = replace(corpus, train=train, epoch_rows=epoch_rows, dropped=dict(+dropped))
    return corpus
