"""The field that a task names. It encodes what is to be learned, and chooses the input fields that go with it."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from runner.console import excerpt, notice
from runner.data.batch import Batch, Padded
from runner.data.fields.audio import AudioField
from runner.data.fields.base import Field, Fitting
from runner.data.fields.category import CategoryField
from runner.data.fields.number import NumberField
from runner.data.fields.pair import PairField
from runner.data.fields.text import TextField
from runner.data.padding import Padding
from runner.errors import require

IGNORED = -100  # the label that the losses of torch and `transformers` leave out


class Skipped(NamedTuple):
    """Rows that proved unusable only once they were in a batch."""

    names: list[str]
    problem: str
    remedy: str


@dataclass
class TargetField(Field):
    labels: list[str]  # the names of the model's outputs, unless those are tokens

    can_pack: ClassVar[bool] = False
    labels_a_row: ClassVar[int] = 1  # roughly; trainer.max_epochs=auto gives fewer epochs to more labels
    whole_when_held_out: ClassVar[bool] = False  # the padding truncates no held-out item that `apply_limits` gives
    plans_answer: ClassVar[bool] = False  # the last of `sequences` is a decoder's answer, which is never truncated

    @classmethod
    def input_fields(cls, fitting: Fitting) -> list[Field]:
        """Fit a field for each input. A target that lays out the input itself, as a next token does, overrides this."""
        columns = fitting.corpus.columns
        groups: list[tuple[type[Field], tuple[str, ...]]] = [
            (PairField, columns.pair),
            *((TextField, (name,)) for name in columns.text if name not in columns.pair),
            (AudioField, columns.audio),
            (CategoryField, columns.categorical),
            (NumberField, columns.numeric),
        ]
        return [kind.fit(list(names), fitting) for kind, names in groups if names]

    def is_labelled(self, rows: pa.Table) -> bool:
        """Tell whether the rows have the target columns, which rows that are only to be predicted lack."""
        return set(self.columns) <= set(rows.column_names)

    def check_transformed(self, rows: pa.Table) -> None:
        """Refuse, before training, a target that a transform wrote and that cannot be encoded."""

    def check_padding(self, padding: Padding) -> None:
        require(self.can_pack or not padding.packs, "Packing is for language models. Use padding=bucketed.")

    def for_transformers(self) -> "TargetField":
        """Return the field that `runner.datamodule` uses, for a target that `transformers` wants laid out otherwise."""
        return self

    def named_tensors(self, batch: Batch) -> dict[str, Any]:
        target = batch.target
        labels = target.values.masked_fill(~target.mask, IGNORED) if isinstance(target, Padded) else target
        own = {"labels": labels, "label_mask": batch.known_cells, "row_weights": batch.row_weights}
        return super().named_tensors(batch) | {name: tensor for name, tensor in own.items() if tensor is not None}

    def report_skipped(self, skipped: Skipped) -> None:
        """Tell the user of rows that were left out of a loss or a score."""
        if skipped.names:
            notice(f"{len(skipped.names):,} rows {skipped.problem}: {excerpt(skipped.names)}. {skipped.remedy}.")

    def count_labels(self, rows: pa.Table) -> dict[str, int]:
        """Count how often each label occurs, for `inspect`."""
        return {}

    def format_item(self, item: Any) -> str:
        """Write one of the items that `inspect` lists as a line of text."""
        return excerpt(item, 110)
