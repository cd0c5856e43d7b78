"""Target columns as arrays, and back. The state is plain JSON, saved with the model."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.corpus import Corpus
from runner.data.encoders.columns import as_floats
from runner.errors import UsageError, nearest, require


@dataclass
class Target:
    """Class names become numbers from 0; flags stay; quantities are standardised, after log1p if asked."""

    columns: list[str]
    labels: list[str]
    named_classes: bool
    log: bool = False
    mean: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)  # the share of training rows that have each label
    class_weights: list[float] | None = None

    @classmethod
    def fit(cls, corpus: Corpus) -> "Target":
        columns = list(corpus.columns.target)
        target = cls(
            columns, list(corpus.labels), corpus.task in ("binary", "multiclass"), corpus.target_scale == "log"
        )
        if not corpus.labels:
            return target
        truth = target.truth(corpus.train)
        if corpus.task == "regression":
            values = np.log1p(truth) if target.log else truth
            target.mean, target.scale = (
                values.mean(axis=0).tolist(),
                [each or 1.0 for each in values.std(axis=0).tolist()],
            )
            return target
        rates = (
            np.bincount(truth, minlength=len(target.labels)) / len(truth)
            if target.named_classes
            else truth.mean(axis=0)
        )
        target.rates = rates.tolist()
        if isinstance(corpus.class_weights, dict):
            for label, weight in corpus.class_weights.items():
                require(
                    label in target.labels, f"data.class_weights: no label '{label}'. {nearest(label, target.labels)}"
                )
                require(weight >= 0, f"data.class_weights: the weight of '{label}' must be 0 or more.")
            target.class_weights = [float(corpus.class_weights.get(label, 1)) for label in target.labels]
        elif corpus.class_weights is not None:
            even = 1 / len(rates) if target.named_classes else 1 - rates
            target.class_weights = np.divide(even, rates, out=np.ones_like(rates), where=rates > 0).tolist()
        return target

    def truth(self, rows: pa.Table) -> np.ndarray:
        """What predictions are scored against: class numbers [rows], or float64 [rows, columns] in the file's units."""
        if not self.named_classes:
            values = np.stack([as_floats(rows[name]) for name in self.columns], axis=1)
            require(np.isfinite(values).all(), f"A transform left an item without a value for {self.columns}.")
            return values
        names = rows[self.columns[0]]
        numbers = pc.index_in(names, pa.array(self.labels, pa.large_string()))
        if numbers.null_count:
            odd = names.filter(pc.is_null(numbers))[0].as_py()
            raise UsageError(f"An item has the label '{odd}', and labels never change. {nearest(odd, self.labels)}")
        return numbers.to_numpy().astype(np.int64)

    def encode(self, rows: pa.Table) -> np.ndarray:
        truth = self.truth(rows)
        if self.mean:
            truth = ((np.log1p(truth) if self.log else truth) - self.mean) / self.scale
        return truth if self.named_classes else truth.astype(np.float32)

    def in_original_units(self, standardised: np.ndarray) -> np.ndarray:
        values = standardised * self.scale + self.mean
        return np.expm1(np.maximum(values, 0)) if self.log else values
