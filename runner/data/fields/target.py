"""The field that a task names. It encodes what is to be learned, and chooses the input fields that go with it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import pyarrow as pa

from runner.console import excerpt, notice
from runner.data.batch import Batch, Padded
from runner.data.corpus import Columns
from runner.data.fields.audio import AudioField
from runner.data.fields.base import Field, Fitting
from runner.data.fields.category import CategoryField
from runner.data.fields.number import NumberField
from runner.data.fields.pair import PairField
from runner.data.fields.text import TextField
from runner.data.items import Items
from runner.data.padding import Padding
from runner.data.rows.target_reader import TargetReader
from runner.errors import require

if TYPE_CHECKING:
    from torch import Tensor

IGNORED = -100  # the label that the losses of torch and `transformers` leave out
_NEW_CLASS_MARGIN = 2.0  # a new class starts this far below the mean logit of the trained ones


class Skipped(NamedTuple):
    """Rows that proved unusable only once they were in a batch."""

    names: list[str]
    problem: str
    remedy: str


class Scaling(NamedTuple):
    """How quantities were standardised for the model, with an entry for each label."""

    mean: list[float]
    scale: list[float]
    log: bool  # log1p came first


@dataclass
class TargetField(Field, TargetReader):
    """All of a task that is needed without torch: how its target is read and encoded, and what it asks of a model."""

    labels: list[str]  # the names of the model's outputs, unless those are tokens

    can_pack: ClassVar[bool] = False
    labels_a_row: ClassVar[int] = 1  # roughly; trainer.max_epochs=auto gives fewer epochs to more labels
    labels_words: ClassVar[bool] = False  # `count_labels` counts words, and not rows
    whole_when_held_out: ClassVar[bool] = False  # the padding truncates no held-out item that `apply_limits` gives
    plans_answer: ClassVar[bool] = False  # the last of `sequences` is a decoder's answer, which is never truncated
    splits_long_inputs: ClassVar[bool] = False  # `apply_limits` cuts a long text into items, and loses none of it
    takes_sections: ClassVar[tuple[str, ...]] = ()  # of the config's `samples` and `generate`
    problem_type: ClassVar[str | None] = None  # as a sequence classifier of `transformers` names it, if one can serve
    can_average: ClassVar[bool] = False  # the mean of several models' predictions is a prediction too
    labels_compete: ClassVar[bool] = False  # a softmax picks one of them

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

    def run(self, model: Callable[[Batch], Any], batch: Batch) -> Any:
        """Call the model for `run_model`. A target that the model has to read as an input calls it again."""
        return model(batch)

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

    def text_columns(self, columns: Columns) -> tuple[str, ...]:
        """Name the columns whose bytes a stream's window counts."""
        return columns.text

    # What a model asks, to start its output layer.

    def prior_logits(self, outputs: int) -> "Tensor | None":
        """Return the bias that a new output layer of this width starts from, if the training rows suggest one."""
        return None

    def fits_head(self, outputs: int) -> bool:
        """Tell whether a sequence classifier of `transformers` can give a task this many outputs."""
        return self.problem_type is not None and outputs == len(self.labels)

    def scaling(self) -> Scaling | None:
        """Say how the model's outputs differ from the data's own units, in which a published head answers."""
        return None

    @property
    def labels_averaged(self) -> int:
        """The number of separate decisions that the loss is the mean of. Each gets that much less gradient."""
        return 1

    def as_published(self, labels: list[str]) -> "TargetField":
        """Return the target that a checkpoint's own head was trained on, given its labels."""
        return replace(self, labels=labels)

    def copy_outputs(self, ours: "Tensor", theirs: "Tensor", earlier: "TargetField") -> bool:
        """Copy the rows of an output layer's weight or bias for the labels that both have. Tell if any were.

        Where labels compete, a new one gets the mean of the trained rows, so that it cannot win before it is trained.
        """
        shared = [label for label in self.labels if label in earlier.labels]
        fits = type(earlier) is type(self) and (len(ours), len(theirs)) == (len(self.labels), len(earlier.labels))
        if not fits or len(shared) <= self.labels_compete:  # one logit of a softmax says nothing alone
            return False
        rows = theirs[[earlier.labels.index(label) for label in shared]]
        if self.labels_compete:
            ours[:] = rows.mean(0) - (_NEW_CLASS_MARGIN if ours.dim() == 1 else 0)
        ours[[self.labels.index(label) for label in shared]] = rows.to(ours.dtype)
        return True

    # What predicting and exporting ask.

    def decisions(self, kind: str, thresholds: dict[str, float]) -> Any:
        """Return the Decisions that turn a probability for each label into labels, or None if there are none."""
        return None

    def activation(self, logits: "Tensor") -> "Tensor":
        """Turn the logits of an exported sequence classifier into predictions."""
        return logits

    def is_one_cell(self, given: Mapping[str, Any]) -> bool:
        """Tell whether a dict that was passed to `.predict` is the value of the one input, and not a row of columns."""
        return False

    def inputs_for_matches(self) -> list[Field] | None:
        """Return the input fields for `embed(matches=True)`, if a match is read otherwise than a query."""
        return None

    def write_export(self, folder: Path, model: Any, max_length: int) -> None:
        """Add the files that another library needs beside those of `transformers`."""

    def chat_template(self) -> str | None:
        return None

    def joined_columns(self, columns: Columns) -> tuple[str, ...]:
        """Name the text columns, if several are joined into one text with a line `name: cell` for each."""
        return ()


@dataclass
class NoTarget(TargetField):
    """The target field of a task that learns from the inputs alone. Its batches have no `target`."""

    has_column = False
    takes_keys = ()

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        return cls([], [])

    def encode(self, rows: pa.Table, precomputed: None, items: Items) -> None:
        pass
