"""Made-up inputs, on which an export has to give the outputs of the trained model."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from runner.data.held_out import HeldOut
from runner.data.padding import Longest
from runner.data.words import LISTS
from runner.inference.predictor import Predictor
from runner.models.pretrained.classifier import Classifier
from runner.models.sizes import Sizes
from runner.tasks.tagging.target import WORD_STARTS, WordsField

_TEXTS = ["A short text.", "Zoë paid 3 euros for a good, if rather small, cup of tea!"]
_WORDS = ["Ann", "unpacked", "in", "Oslo"]
_LONGEST_EXAMPLE = 1024  # tokens; truncation is tried where the limit is below this


class Examples:
    """A classifier is compared from the texts on, since a tokenizer's template and limit are part of its answers.

    A tagger is compared from the words on. Any other network is compared from its input tensors on.
    """

    def __init__(self, predictor: Predictor, sizes: Sizes) -> None:
        self.predictor, self.sizes = predictor, sizes
        self.model: Any = predictor.model
        self.words_field = next((field for field in sizes.encoding.inputs if isinstance(field, WordsField)), None)
        texts, limit = list(_TEXTS), sizes.max_length or _LONGEST_EXAMPLE
        if limit < _LONGEST_EXAMPLE and predictor.padding.truncate != "both":  # transformers cuts one end only
            texts.append(" ".join(["good", *["tea"] * limit, "bad"]))
        self.columns = [texts, texts[::-1]] if sizes.encoding.columns.pair else [texts]

    @torch.no_grad()
    def ours(self) -> np.ndarray:
        if isinstance(self.model, Classifier):
            columns = [pa.array(texts, pa.large_string()) for texts in self.columns]
            return self.predictor.score(pa.table(columns, self.sizes.encoding.columns.text)).predictions
        if self.words_field:
            rows = pa.table({self.words_field.name: pa.array([_WORDS], LISTS)})
            (batch,) = HeldOut.of(rows, self.sizes.encoding, self.sizes.encoding.fit_padding(Longest())).batches()
            batch = batch.tensors()
            return self.model(batch)[batch.fields[self.words_field.name].extras[WORD_STARTS]].double().numpy()
        return _logits(self.model.network, self._tensors()).numpy()

    @torch.no_grad()
    def theirs(self, network: Any, tokenizer: Any) -> np.ndarray:
        if self.words_field:
            adds_space = getattr(tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", False)
            space = " " if self.words_field.needs_space() and not adds_space else ""
            inputs = tokenizer([space + word for word in _WORDS], is_split_into_words=True, return_tensors="pt")
            return _logits(network, inputs)[0, list(map(inputs.word_ids().index, range(len(_WORDS))))].numpy()
        if not isinstance(self.model, Classifier):
            return _logits(network, self._tensors()).numpy()
        logits = _logits(network, tokenizer(*self.columns, truncation=True, padding=True, return_tensors="pt"))
        task = self.sizes.encoding.task
        return (
            logits if task == "regression" else logits.sigmoid() if task == "multilabel" else logits.softmax(1)
        ).numpy()

    def _tensors(self) -> dict[str, Tensor]:
        if features := self.sizes.features:
            noise = np.random.default_rng(0).normal(0, 0.1, features.sample_rate).astype(np.float32)
            inputs = dict(features.extractor(noise, sampling_rate=features.sample_rate, return_tensors="pt"))
        else:
            ids, _ = self.sizes.encoding.tokenizer.encode_chunk(pa.array(_TEXTS, pa.large_string()))
            inputs = {"input_ids": torch.tensor(ids[None, : self.sizes.max_length].tolist())}
        if self.model.network.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.tensor([[0, 1, 2]])
        return inputs


def _logits(network: Any, inputs: Any) -> Tensor:
    logits: Tensor = network(**inputs).logits
    return logits.double()
