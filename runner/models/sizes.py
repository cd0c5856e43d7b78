"""What a model has to know of the data to be built. A constructor is handed those of these that it names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.data.encoders.encoding import Encoding


@dataclass(frozen=True)
class Sizes:
    encoding: Encoding
    num_outputs: int  # the width of the logits
    per_step: bool  # logits for each step, and not one set a row
    causal: bool  # a step may not see the steps after it
    max_length: int | None  # the widest that any batch can be
    packed: bool
    saved: Path | None = None  # the model/ folder, when weights are about to be loaded from it

    def offered(self) -> dict[str, Any]:
        encoding = self.encoding
        classes = len(encoding.target.labels) if encoding.target.named_classes else self.num_outputs
        return {
            "sizes": self,
            "vocab_size": encoding.tokenizer.size,
            "pad_id": encoding.tokenizer.pad_id,
            "num_outputs": self.num_outputs,
            "num_classes": classes,
            "num_labels": classes,
            "max_length": self.max_length,
            "categorical_sizes": encoding.categories.sizes,
            "num_numeric": encoding.quantiles.width,
            "num_features": encoding.speech.features.width if encoding.speech else None,
        }


OFFERED = (
    *("sizes", "vocab_size", "pad_id", "num_outputs", "num_classes", "num_labels"),
    *("max_length", "categorical_sizes", "num_numeric", "num_features"),
)
