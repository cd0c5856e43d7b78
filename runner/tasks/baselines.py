"""What a run is measured against, on its own rows and metrics: the constant answer, and linear models."""

import copy
from abc import abstractmethod
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash

from runner.console import excerpt, notice
from runner.data.batch import Batch, Padded
from runner.data.cache import Cache, checksum, digest_texts
from runner.data.corpus import SECONDS, Corpus, take_rising
from runner.data.held_out import HeldOut
from runner.data.items import Items
from runner.data.padding import Padding
from runner.data.split import as_plain_text
from runner.data.targets import RowTarget
from runner.models.base import Model
from runner.tasks.base import BaselineScorer, Metrics, Task
from runner.tasks.frozen import frozen_vectors

# The bounds of baseline.linear=auto. Features cost by the character, and fitting by the character and the output.
MOST_ROWS, MOST_CHARACTERS, MOST_CHARACTERS_TIMES_OUTPUTS = 50_000, 1_500_000, 70_000_000
# The bound of baseline.frozen=auto: about a minute on a CPU. A second of speech is 50 steps, as are 200 characters.
_MOST_CHARACTERS_TIMES_PARAMETERS, _CHARACTERS_A_SECOND = 3e13, 200
_GIVES_AWAY = 0.7  # of the variance; a copy of two classes explains this much when 8% of the labels are wrong
_MOST_BYTES_COUNTED = 2_000_000  # of the training rows whose tokens or tags give the constant answer


def score_baselines(
    task: Task, corpus: Corpus, splits: Mapping[str, HeldOut], cache: Cache, monitor: str
) -> dict[str, Any]:
    """Return the `baseline/*` keys of results.json. A baseline that fails is reported, and the run goes on."""
    task = copy.copy(task)
    task.calibration = {}  # that was fitted to the model
    splits = {name: held_out for name, held_out in splits.items() if len(held_out.table)}
    kept, results = {*task.all_directions, monitor.removeprefix("val/")}, dict[str, Any]()
    for name, score in task.baselines(corpus).items():
        if isinstance(score, str):
            results[f"baseline/{name}/skipped"] = score
            continue
        try:
            for split, scores in (score(corpus, splits, cache) if splits else {}).items():
                results |= {f"baseline/{name}/{split}/{key}": value for key, value in scores.items() if key in kept}
        except Exception as error:
            notice(f"The {name} baseline is left out, since it failed with {type(error).__name__}: {excerpt(error)}")
    return results


class RowTask(Task):
    """A task with an output for each label of a row. Its baselines give logits, which are scored like a model's."""

    linear_is_logistic: ClassVar[bool]  # else it is a ridge regression
    _frozen: Mapping[str, np.ndarray] | str | None = None  # each split's vectors, or the reason why there are none

    @abstractmethod
    def constant_logits(self) -> np.ndarray:
        """Return the best logits for a row of which nothing is known."""

    def linear_targets(self, rows: pa.Table) -> np.ndarray:
        """Return what the linear model is fitted to, as float [rows, outputs] with NaN in an empty cell."""
        target = self._encoded_target(rows)
        return np.where(True if target.mask is None else target.mask, target.values.astype(float), np.nan)

    def linear_logits(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def baselines(self, corpus: Corpus) -> dict[str, BaselineScorer | str]:
        # A subclass with predictions of its own may mean something else by its logits.
        if not self.is_built_in("predict"):
            return {}
        baselines: dict[str, BaselineScorer | str] = {"constant": self._constant}
        wanted = self.settings.baseline.linear
        if wanted and not corpus.streamed and not corpus.columns.audio:
            baselines["linear"] = (wanted == "auto" and self._too_large(corpus)) or self._linear
        if self._frozen is not None:
            baselines["frozen"] = self._frozen if isinstance(self._frozen, str) else self._on_frozen
        return baselines

    def note_frozen(self, model: Model, corpus: Corpus, padding: Padding) -> None:
        wanted = self.settings.baseline.frozen
        if not wanted or corpus.streamed or not self.is_built_in("predict"):
            return
        tables = {name: rows for name in ("train", "val", "test") if len(rows := getattr(corpus, name))}
        seconds = sum(pc.sum(rows[SECONDS]).as_py() for rows in tables.values() if SECONDS in rows.column_names)
        work = (_characters(corpus) + _CHARACTERS_A_SECOND * seconds) * sum(map(torch.numel, model.parameters()))
        if wanted == "auto" and (
            work > _MOST_CHARACTERS_TIMES_PARAMETERS or sum(map(len, tables.values())) > MOST_ROWS
        ):
            self._frozen = "this model would take long over so much data"
            return
        splits = {name: HeldOut.of(rows, self.encoding, padding) for name, rows in tables.items()}
        self._frozen = {name: frozen_vectors(model, self, split) for name, split in splits.items()}

    def regression_logits(self, seen: np.ndarray, unseen: np.ndarray, train: pa.Table) -> np.ndarray:
        """Fit a linear model to the vectors of the training rows, and return its logits for the `unseen` ones."""
        from runner.tasks.tfidf import linear_outputs

        outputs = linear_outputs(seen, unseen, self.linear_targets(train), self.linear_is_logistic, is_wide=False)
        return self.linear_logits(outputs)

    def giveaway_columns(self, train: pa.Table) -> dict[str, float]:
        from runner.tasks.tfidf import explained_by_each

        explained = explained_by_each(train, self.encoding.columns, self.linear_targets(train))
        return {name: share for name, share in explained.items() if share >= _GIVES_AWAY}

    def _too_large(self, corpus: Corpus) -> str | None:
        tables = corpus.train, corpus.val, corpus.test
        if (count := sum(map(len, tables))) > MOST_ROWS:
            return f"{count:,} rows are over the limit of {MOST_ROWS:,}"
        size, limit = _characters(corpus), min(MOST_CHARACTERS, MOST_CHARACTERS_TIMES_OUTPUTS // self.num_outputs)
        return f"{size:,} characters are over the limit of {limit:,}" if size > limit else None

    def _constant(self, corpus: Corpus, splits: Mapping[str, HeldOut], cache: Cache) -> dict[str, Metrics]:
        logits = self.constant_logits()
        return {
            name: self._report(np.tile(logits, (len(split.table), 1)), split.table) for name, split in splits.items()
        }

    def _linear(self, corpus: Corpus, splits: Mapping[str, HeldOut], cache: Cache) -> dict[str, Metrics]:
        columns, held_out = corpus.columns, pa.concat_tables(split.table for split in splits.values())

        def build(folder: Path) -> None:
            from runner.tasks.tfidf import fit_and_predict  # scikit-learn takes a second to import

            outputs = fit_and_predict(corpus.train, held_out, columns, targets, self.linear_is_logistic)
            np.save(folder / "outputs.npy", outputs)

        targets = self.linear_targets(corpus.train)
        texts = [
            digest_texts(as_plain_text(rows[name]) for name in columns.inputs) for rows in (corpus.train, held_out)
        ]
        code = [version("scikit-learn"), checksum(Path(__file__).with_name("tfidf.py"))]
        ingredients = [texts, xxhash.xxh3_64_hexdigest(targets.tobytes()), self.linear_is_logistic, vars(columns), code]
        outputs = np.load(cache.entry("baselines", ingredients, build) / "outputs.npy")
        return self._report_splits(self.linear_logits(outputs), splits)

    def _on_frozen(self, corpus: Corpus, splits: Mapping[str, HeldOut], cache: Cache) -> dict[str, Metrics]:
        assert isinstance(self._frozen, Mapping)
        seen, unseen = self._frozen["train"], np.concatenate([self._frozen[name] for name in splits])
        centre = seen.mean(0)
        spread = np.linalg.norm(seen - centre, axis=1).mean() or 1.0
        logits = self.regression_logits((seen - centre) / spread, (unseen - centre) / spread, corpus.train)
        return self._report_splits(logits, splits)

    def _report_splits(self, logits: np.ndarray, splits: Mapping[str, HeldOut]) -> dict[str, Metrics]:
        of_splits = np.split(logits, np.cumsum([len(split.table) for split in splits.values()])[:-1])
        return {name: self._report(own, splits[name].table) for name, own in zip(splits, of_splits, strict=True)}

    def _report(self, logits: np.ndarray, rows: pa.Table) -> Metrics:
        batch = Batch({}, {}, None, np.arange(len(rows)), np.ones(len(rows)), masked=True)
        self._encoded_target(rows).pad(batch, {}, [])
        batch = batch.tensors()
        return self.report(self.join([self.score(self.shaped(torch.tensor(logits), batch), batch)]), rows)

    def _encoded_target(self, rows: pa.Table) -> RowTarget:
        items = Items({}, {}, None, np.arange(len(rows)))
        self.target.encode(rows, None, items)
        assert isinstance(items.target, RowTarget)
        return items.target


def _characters(corpus: Corpus) -> int:
    tables = corpus.train, corpus.val, corpus.test
    return sum(pc.sum(pc.utf8_length(rows[name])).as_py() or 0 for rows in tables for name in corpus.columns.text)


def counted_steps(held_out: HeldOut) -> np.ndarray:
    """Return the target of every step that the loss counts."""
    targets = (batch.target for batch in held_out.batches())
    return np.concatenate([target.values[target.mask] for target in targets if isinstance(target, Padded)])


def log_shares_of_steps(task: Task, corpus: Corpus, splits: Mapping[str, HeldOut]) -> np.ndarray:
    """Count each token or tag in evenly spaced training rows, and once more so that none is impossible."""
    train, padding = corpus.train, next(iter(splits.values())).padding
    sample = take_rising(train, np.arange(0, len(train), 1 + train.nbytes // _MOST_BYTES_COUNTED))
    counts = 1 + np.bincount(counted_steps(HeldOut.of(sample, task.encoding, padding)), minlength=task.num_outputs)
    return np.log(counts / counts.sum())
