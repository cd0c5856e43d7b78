"""Made-up inputs, on which an export for `transformers` has to give the outputs of the trained model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from runner.data.fields.base import ExportExample
from runner.data.padding import Longest
from runner.errors import RunError
from runner.inference.load import SavedModel
from runner.models.pretrained.classifier import Classifier
from runner.models.pretrained.example import TEXTS, example_inputs, example_outputs
from runner.models.sizes import Sizes
from runner.tasks.predictor import Predictor

_LONGEST_EXAMPLE = 1024  # tokens; truncation is tried where the limit is below this
# As shares of the largest output. The run may have been on another machine, whose kernels round otherwise.
_ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 1e-1}


class Check(NamedTuple):
    expected: np.ndarray  # what the trained model gives
    run: Callable[[Any, Any], Tensor]  # gives the same from an export's network and tokenizer

    @torch.no_grad()
    def difference(self, network: Any, tokenizer: Any) -> float:
        return float(np.abs(self.run(network, tokenizer).double().numpy() - self.expected).max())


def check_against_run(saved: SavedModel, network: Any, sizes: Sizes) -> None:
    """Refuse a network, just loaded, that does not give the outputs which it gave in its run, if those were stored."""
    if stored := saved.facts.get("example_outputs"):
        expected = np.array(stored, float)
        difference = np.abs(example_outputs(network, sizes) - expected).max()
        if not difference <= _ROUNDING[network.dtype] * max(1.0, np.abs(expected).max()):
            raise RunError(
                f"Nothing was exported: as loaded from {saved.folder}, the model's outputs differ by {difference:.2g} "
                "from those that it gave in its run. Copy that folder again, or use the run's version of transformers."
            )


@torch.no_grad()
def make_check(predictor: Predictor, sizes: Sizes) -> Check:
    """Run the trained model. Call this before the network is changed for the export."""
    if isinstance(predictor.model, Classifier):
        return _from_texts(predictor, sizes)
    for field in sizes.encoding.inputs:
        if example := field.export_example():
            return _from_example(predictor, example)
    return _from_tensors(predictor.model.network, sizes)


def _from_texts(predictor: Predictor, sizes: Sizes) -> Check:
    """Begin with texts, since a tokenizer's template and limit are part of a classifier's answers."""
    encoding, texts, limit = sizes.encoding, list(TEXTS), sizes.max_length or _LONGEST_EXAMPLE
    if limit < _LONGEST_EXAMPLE and predictor.padding.truncate != "both":  # transformers cuts one end only
        texts.append(" ".join(["good", *["tea"] * limit, "bad"]))
    columns = [texts, texts[::-1]] if encoding.columns.pair else [texts]

    def run(network: Any, tokenizer: Any) -> Tensor:
        inputs = tokenizer(*columns, truncation=True, padding=True, return_tensors="pt")
        return encoding.target.activation(network(**inputs).logits.double())

    rows = pa.table([pa.array(column, pa.large_string()) for column in columns], encoding.columns.text)
    return Check(predictor.score(rows).predictions, run)


def _from_example(predictor: Predictor, example: ExportExample) -> Check:
    uncut = replace(predictor, padding=predictor.task.encoding.fit_padding(Longest()))
    ((logits, batch),) = uncut.outputs(example.rows)
    return Check(example.ours(logits, batch).double().numpy(), example.theirs)


def _from_tensors(trained: Any, sizes: Sizes) -> Check:
    inputs = example_inputs(trained, sizes)
    return Check(trained(**inputs)[0].double().numpy(), lambda network, _: network(**inputs)[0])
