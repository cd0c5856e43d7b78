"""What a run is measured against: the constant answer and a linear model, on the run's own rows and metrics."""

import math
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.special import log_expit, logit

from runner.console import excerpt, notice
from runner.data.batch import Batch, Padded
from runner.data.cache import checksum, digest_texts
from runner.data.corpus import take_rising
from runner.data.held_out import HeldOut
from runner.data.items import Items
from runner.data.split import as_plain_text
from runner.data.targets import RowTarget
from runner.errors import require
from runner.tasks.base import Metrics, Task
from runner.tasks.classification.task import Binary, Multiclass, Multilabel
from runner.tasks.language_model.task import LanguageModel
from runner.tasks.regression.task import Regression
from runner.tasks.tagging.task import Tagging
from runner.training.experiment import Prepared

# The bounds of baseline.linear=auto. Features cost by the character, and fitting by the character and the output.
MOST_ROWS, MOST_CHARACTERS, MOST_CHARACTERS_TIMES_OUTPUTS = 50_000, 1_500_000, 70_000_000
_MOST_BYTES_COUNTED = 2_000_000  # of the training rows whose tokens or tags give the constant answer
_LEAST_RATE = 1e-6  # keeps the loss finite for a class that no training row has


def check_baseline(prepared: Prepared, task: Task) -> None:
    require(
        prepared.experiment.baseline.linear is not True or _suits_linear(prepared, task),
        "baseline.linear=true cannot apply: it is for classification and regression on a table that is not streamed "
        "and has no audio. Set baseline.linear=auto.",
    )


def score_baselines(prepared: Prepared, monitor: str) -> dict[str, Any]:
    """Return the `baseline/*` keys of results.json. A baseline that fails is reported, and the run goes on."""
    task: Task = prepared.experiment.make_task(prepared.encoding)  # a new one has nothing fitted to the model
    splits = {"val": prepared.plain_val, "test": prepared.test}
    if "val" in prepared.pipeline.refresh.splits:  # the model's score is then of other texts
        del splits["val"]
    splits = {name: held_out for name, held_out in splits.items() if len(held_out.table)}
    baselines, results = {"constant": _constant}, dict[str, Any]()
    if _suits_linear(prepared, task) and prepared.experiment.baseline.linear:
        if prepared.experiment.baseline.linear == "auto" and (reason := _too_large(prepared, task)):
            results["baseline/linear/skipped"] = reason
        else:
            baselines["linear"] = _linear
    if not splits:
        return results
    kept = {*task.all_directions, monitor.removeprefix("val/")}
    for name, score in baselines.items():
        try:
            for split, scores in score(prepared, task, splits):
                results |= {f"baseline/{name}/{split}/{key}": value for key, value in scores.items() if key in kept}
        except Exception as error:
            notice(f"The {name} baseline is left out, since it failed with {type(error).__name__}: {excerpt(error)}")
    return results


def _answers_rows(task: Task) -> bool:
    """Tell whether logits are the answers. A subclass with predictions of its own may mean something else by them."""
    return any(type(task).predict is kind.predict for kind in (Multiclass, Multilabel, Regression))


def _suits_linear(prepared: Prepared, task: Task) -> bool:
    return _answers_rows(task) and not prepared.corpus.streamed and not prepared.corpus.columns.audio


def _too_large(prepared: Prepared, task: Task) -> str | None:
    corpus = prepared.corpus
    tables = corpus.train, corpus.val, corpus.test
    if (count := sum(map(len, tables))) > MOST_ROWS:
        return f"{count:,} rows are over the limit of {MOST_ROWS:,}"
    size = sum(pc.sum(pc.utf8_length(rows[name])).as_py() or 0 for rows in tables for name in corpus.columns.text)
    limit = min(MOST_CHARACTERS, MOST_CHARACTERS_TIMES_OUTPUTS // task.num_outputs)
    return f"{size:,} characters are over the limit of {limit:,}" if size > limit else None


def _constant(prepared: Prepared, task: Task, splits: dict[str, HeldOut]) -> Iterator[tuple[str, Metrics]]:
    if _answers_rows(task):
        logits = _constant_logits(task)
        for split, held_out in splits.items():
            yield split, _score_rows(task, np.tile(logits, (len(held_out.table), 1)), held_out.table)
    elif type(task) in (Tagging, LanguageModel):
        log_shares = _log_shares_of_steps(prepared, task)
        score = _score_tags if isinstance(task, Tagging) else _score_tokens
        for split, held_out in splits.items():
            yield split, score(task, log_shares, held_out)


def _constant_logits(task: Task) -> np.ndarray:
    if isinstance(task, Regression):
        return np.zeros(task.num_outputs)  # targets are standardised, so this is the training mean
    rates = np.clip(task.target.rates, _LEAST_RATE, 1 - _LEAST_RATE)
    return logit(rates) if isinstance(task, Multilabel) else np.log(rates)


def _score_rows(task: Task, logits: np.ndarray, rows: pa.Table) -> Metrics:
    places = np.arange(len(rows))
    batch, target = Batch({}, {}, None, places, np.ones(len(rows)), masked=True), _encoded_target(task, rows)
    target.pad(batch, {}, [])
    return task.report(task.join([task.score(torch.tensor(logits), batch.tensors())]), rows)


def _encoded_target(task: Task, rows: pa.Table) -> RowTarget:
    items = Items({}, {}, None, np.arange(len(rows)))
    task.target.encode(rows, None, items)
    assert isinstance(items.target, RowTarget)
    return items.target


def _counted_steps(held_out: HeldOut) -> np.ndarray:
    targets = (batch.target for batch in held_out.batches())
    return np.concatenate([target.values[target.mask] for target in targets if isinstance(target, Padded)])


def _log_shares_of_steps(prepared: Prepared, task: Task) -> np.ndarray:
    """Count each token or tag in evenly spaced training rows, and once more so that none is impossible."""
    train = prepared.corpus.train
    sample = take_rising(train, np.arange(0, len(train), 1 + train.nbytes // _MOST_BYTES_COUNTED))
    steps = _counted_steps(HeldOut.of(sample, prepared.encoding, prepared.eval_padding))
    counts = 1 + np.bincount(steps, minlength=task.num_outputs)
    return np.log(counts / counts.sum())


def _score_tags(task: Task, log_shares: np.ndarray, held_out: HeldOut) -> Metrics:
    logits, batches = torch.tensor(log_shares), (batch.tensors() for batch in held_out.batches())
    scored = task.join([task.score(logits.expand(*batch.target_mask.shape, -1), batch) for batch in batches])
    return task.report(scored, held_out.table.take(scored.rows))


def _score_tokens(task: Task, log_shares: np.ndarray, held_out: HeldOut) -> Metrics:
    """Look the losses up, since logits over the whole vocabulary would cost as much as the model's last layer."""
    loss = float(-log_shares[_counted_steps(held_out)].mean())
    return {"loss": loss, "perplexity": math.exp(loss)}


def _linear(prepared: Prepared, task: Task, splits: dict[str, HeldOut]) -> Iterator[tuple[str, Metrics]]:
    corpus, columns = prepared.corpus, prepared.corpus.columns
    held_out = pa.concat_tables(split.table for split in splits.values())

    def build(folder: Path) -> None:
        from runner.training.tfidf import fit_and_predict  # scikit-learn takes a second to import

        targets, are_flags = _linear_targets(task, corpus.train), not isinstance(task, Regression)
        np.save(folder / "outputs.npy", fit_and_predict(corpus.train, held_out, columns, targets, are_flags))

    contents = [digest_texts(as_plain_text(rows[name]) for name in columns.used) for rows in (corpus.train, held_out)]
    code = [
        version("scikit-learn"),
        *(checksum(Path(__file__).with_name(name)) for name in ("tfidf.py", "baselines.py")),
    ]
    ingredients = [contents, code, vars(columns), task.kind, task.target.labels, corpus.target_scale]
    logits = np.load(prepared.experiment.cache.entry("baselines", ingredients, build) / "outputs.npy")
    if isinstance(task, Multiclass) and not isinstance(task, Binary):
        logits = log_expit(logits)  # a softmax of these divides each class's probability by their sum
    for split, scored in splits.items():
        own, logits = np.split(logits, [len(scored.table)])
        yield split, _score_rows(task, own, scored.table)


def _linear_targets(task: Task, rows: pa.Table) -> np.ndarray:
    """Return float [rows, outputs], with NaN in an empty cell. Each class is told from all the others."""
    if isinstance(task, Multiclass):
        flags = task.target.truth(rows)[:, None] == np.arange(len(task.target.labels))
        return flags[:, 1 if isinstance(task, Binary) else 0 :].astype(float)
    target = _encoded_target(task, rows)
    return np.where(True if target.mask is None else target.mask, target.values.astype(float), np.nan)
