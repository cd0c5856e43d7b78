"""What every field does: it is fitted once, turns its columns into a part of the items, and is saved with the model."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from runner.data.batch import Batch
from runner.data.cache import Cache
from runner.data.corpus import Corpus
from runner.data.fields.needs import ModelNeeds
from runner.data.files import as_strings
from runner.data.items import Items
from runner.data.padding import Padding
from runner.data.scratch import slices
from runner.data.tokenizers.base import Tokenizer
from runner.errors import UsageError


@dataclass(frozen=True)
class Fitting:
    """All that a field may be fitted from."""

    corpus: Corpus
    needs: ModelNeeds
    tokenizer: Tokenizer  # not fitted yet, since it learns from the fields' `texts`
    cache: Cache  # its `scratch` holds arrays that may be larger than memory
    earlier: Any = None  # the Encoding of the run that init_from names, whose vocabularies are kept


class ExportExample(NamedTuple):
    """An input for which an exported network has to give the trained model's logits."""

    rows: pa.Table
    ours: Callable[[Any, Batch], Any]  # picks the logits to compare from those of the batch of `rows`
    theirs: Callable[[Any, Any], Any]  # gives them from the exported network and tokenizer


@dataclass
class Field(ABC):
    """A subclass is a dataclass of plain JSON values, which are saved. Only `fit` and `encode` are required."""

    columns: list[str]

    uses_tokenizer: ClassVar[bool] = False
    is_vocabulary: ClassVar[bool] = False  # weights depend on what it has learned, so init_from keeps that
    draws: ClassVar[str] = ""  # what `apply_limits` draws from `Items.seed` at each refresh, such as "masks"
    batches_ahead: ClassVar[int] = 0  # how many batches to pad in the background, for a field that is slow to pad

    @classmethod
    @abstractmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        """Learn from `fitting.corpus.train`. It may be larger than memory, so read it through `chunks`."""

    def attach(self, tokenizer: Tokenizer) -> None:
        """Take the run's tokenizer, once that is fitted or loaded."""
        self.tokenizer = tokenizer

    def texts(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        """Return the texts that the tokenizer should learn from."""
        return []

    def precompute(self, rows: pa.Table, cache: Cache | None) -> Any:
        """Do the slow part of encoding, such as tokenizing, which is done once for rows that no transform changes.

        The result is None, or has an entry for each row and a `take(places)`. With a cache it should be mapped from
        there, since `rows` is then a whole split.
        """
        return None

    @abstractmethod
    def encode(self, rows: pa.Table, precomputed: Any, items: Items) -> None:
        """Add this field's part to `items`, which has one item for each row. `rows` is one window at most."""

    def sequences(self) -> dict[str, float | None]:
        """Name the sequences of this field that the plan counts, each with its steps a second (None for tokens)."""
        return {}

    @property
    def cuts_clips(self) -> bool:
        """Whether the padding's limit shortens this field's audio, as it does a text."""
        return False

    def check_padding(self, padding: Padding) -> None:  # noqa: B027
        """Refuse a padding setting that cannot apply to this field."""

    def apply_limits(self, items: Items, padding: Padding, held_out: bool) -> Items:
        """Split or shorten the items that exceed the padding's limits. In training, items may also be left out."""
        return items

    def unusable_rows(
        self, corpus: Corpus, encode: Callable[[pa.Table], Items], paddings: Sequence[Padding]
    ) -> dict[str, np.ndarray]:
        """Mark the training rows that no stage can use, by reason. Each is counted as `data/dropped/<reason>`."""
        return {}

    def model_sizes(self) -> dict[str, Any]:
        """Return what a model has to know of this field to be built."""
        return {}

    def named_tensors(self, batch: Batch) -> dict[str, Any]:
        """Return this field's part of the dict that `runner.datamodule` yields, named as `transformers` names it."""
        named: dict[str, Any] = {}
        for column in filter(batch.fields.__contains__, self.sequences()):
            padded = batch.fields[column]
            mask = padded.mask if batch.masked else padded.mask.new_ones(padded.mask.shape)
            tensors = {padded.key: padded.values, "attention_mask": mask.long(), **padded.extras}
            named |= {batch.key_prefix(column) + name: tensor for name, tensor in tensors.items()}
        return named

    def describe(self, rows: pa.Table) -> dict[str, list[Any]]:
        """Return the cells that `inspect` shows as the first items, by column."""
        return {}

    def facts(self) -> dict[str, Any]:
        """Return the keys that this field adds to the output of `inspect --json`."""
        return {}

    def unfamiliar(self, rows: pa.Table) -> dict[str, int]:
        """Count the rows that give the model nothing to go on, by description. Many of them point to a wrong file."""
        return {}

    def from_python(self, cells: list[Any]) -> pa.Array | pa.ChunkedArray:
        """Turn the values that were passed to `.predict` into a column like those that a source reads."""
        return strings_from_python(cells)

    def prepare_export(self, tokenizer: Any) -> None:  # noqa: B027
        """Set up the `transformers` tokenizer of an export, so that it gives the tokens that this field does."""

    def export_example(self) -> ExportExample | None:
        """Return what to check an export on, if its users have to give it this field's input in a special way."""
        return None

    def export_settings(self) -> dict[str, Any]:
        """Tell the predict.py of an ONNX export how to `read` this field's cells, as JSON values."""
        raise UsageError(
            f"This model cannot be exported as ONNX: an export reads texts, categories and numbers, and "
            f"{', '.join(self.columns)} is none of these. Its model/ loads with runner.load."
        )

    def state(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)


def chunks(rows: pa.Table) -> Iterator[pa.Table]:
    """Yield the rows in slices of bounded size, without copying them."""
    for part in slices(len(rows)):
        yield rows[part]


def strings_from_python(cells: list[Any]) -> pa.Array | pa.ChunkedArray:
    return as_strings(pa.array(cells, from_pandas=True))
