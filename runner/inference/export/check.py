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
from runner.inference.predictor import Predictor
from runner.models.pretrained.classifier import Classifier
from runner.models.sizes import Sizes

_TEXTS = ["A short text.", "Zoë paid 3 euros for a good, if rather small, cup of tea!"]
_LONGEST_EXAMPLE = 1024  # tokens; truncation is tried where the limit is below this


class Check(NamedTuple):
    expected: np.ndarray  # what the trained model gives
    run: Callable[[Any, Any], Tensor]  # gives the same from an export's network and tokenizer

    @torch.no_grad()
    def difference(self, network: Any, tokenizer: Any) -> float:
        return float(np.abs(self.run(network, tokenizer).double().numpy() - self.expected).max())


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
    encoding, texts, limit = sizes.encoding, list(_TEXTS), sizes.max_length or _LONGEST_EXAMPLE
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
    if features := sizes.features:
        noise = np.random.default_rng(0).normal(0, 0.1, features.sample_rate).astype(np.float32)
        inputs = dict(features.extractor(noise, sampling_rate=features.sample_rate, return_tensors="pt"))
    else:
        ids, _ = sizes.encoding.tokenizer.encode_chunk(pa.array(_TEXTS, pa.large_string()))
        inputs = {"input_ids": torch.tensor(ids[None, : sizes.max_length].tolist())}
    if trained.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.tensor([[0, 1, 2]])
    return Check(trained(**inputs).logits.double().numpy(), lambda network, _: network(**inputs).logits)
