"""What a model has to know of the data to be built. A constructor is handed those of these that it names."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.data.encoding import Encoding


@dataclass(frozen=True)
class Sizes:
    encoding: Encoding
    num_outputs: int  # the width of the logits
    per_step: bool  # logits for each step, and not one set a row
    causal: bool  # a step may not see the steps after it
    max_length: int | None  # the widest that any batch can be
    packed: bool
    saved: Path | None = None  # the model/ folder, when weights are about to be loaded from it
    earlier_run: Path | None = None  # the model/ that init_from names, when the checkpoint was made from it

    @cached_property
    def of_fields(self) -> dict[str, Any]:
        """What the fields say of themselves, over the values for data that has no such field."""
        sizes = {"num_classes": self.num_outputs, "categorical_sizes": (), "num_numeric": 0, "label_rates": []}
        for field in self.encoding.fields:
            sizes |= field.model_sizes()
        return sizes

    @property
    def features(self) -> Any:
        """The Features that the input's steps are made of, or None where they are token ids."""
        return self.of_fields.get("features")

    def offered(self) -> dict[str, Any]:
        return {
            "sizes": self,
            "vocab_size": self.encoding.tokenizer.size,
            "pad_id": self.encoding.tokenizer.pad_id,
            "num_outputs": self.num_outputs,
            "num_classes": self.of_fields["num_classes"],
            "num_labels": self.of_fields["num_classes"],
            "max_length": self.max_length,
            "categorical_sizes": self.of_fields["categorical_sizes"],
            "num_numeric": self.of_fields["num_numeric"],
            "num_features": self.features and self.features.width,
        }


OFFERED = (
    *("sizes", "vocab_size", "pad_id", "num_outputs", "num_classes", "num_labels"),
    *("max_length", "categorical_sizes", "num_numeric", "num_features"),
)
