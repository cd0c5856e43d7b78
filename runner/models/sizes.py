"""What a model has to know of the data to be built, and how large it may be."""

import os
import resource
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.data.encoding import Encoding
from runner.data.fields.target import TargetField
from runner.errors import require

_MOST_LAYERS = 1000
# A model's constructor is handed those of these that it names.
OFFERED = (
    *("sizes", "vocab_size", "pad_id", "num_outputs", "num_classes", "num_labels"),
    *("max_length", "categorical_sizes", "num_numeric", "num_features"),
)
_BYTES_A_PARAMETER = 8  # a weight, and the copy of it that saving or loading makes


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
    earlier_target: TargetField | None = None  # and what its outputs stand for

    @cached_property
    def of_fields(self) -> dict[str, Any]:
        """What the fields say of themselves, over the values for data that has no such field."""
        sizes = {"num_classes": self.num_outputs, "categorical_sizes": (), "num_numeric": 0}
        for field in self.encoding.fields:
            sizes |= field.model_sizes()
        return sizes

    @property
    def features(self) -> Any:
        """The Features that the steps of an audio input are made of, or None if there is no audio."""
        return self.of_fields.get("features")

    @property
    def has_text(self) -> bool:
        """Whether some input is a sequence of token ids."""
        return any(rate is None for field in self.encoding.inputs for rate in field.sequences().values())

    def prior_logits(self) -> Any:
        """Return the bias that a new head starts from, or None. A task may want more outputs than it has labels."""
        target = self.encoding.target
        return target.prior_logits(self.num_outputs) if self.num_outputs <= len(target.labels) else None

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


def refuse_huge_model(sizes: Sizes, matrices_a_layer: int = 3, **settings: int | None) -> None:
    """Refuse a built-in model that cannot fit in memory, before building it takes all there is.

    Only the large matrices are counted, of which a GRU's layer has three, so that no model that fits is refused.
    """
    given = {key: value for key, value in settings.items() if value}
    hidden, layers = given.get("hidden", 0), given.get("layers", 1)
    embedding = given.get("embedding", hidden)
    require(layers <= _MOST_LAYERS, f"model.layers={layers} is over the limit of {_MOST_LAYERS:,}. Lower it.")
    parameters = (sizes.encoding.tokenizer.size + hidden) * embedding + layers * matrices_a_layer * hidden**2
    parameters += given.get("head_hidden", 0) * ((hidden or embedding) + sizes.num_outputs)
    limit = _memory_bytes() // _BYTES_A_PARAMETER
    require(
        parameters <= limit,
        f"With {' '.join(f'model.{key}={value}' for key, value in given.items())}, the model has over {parameters:,} "
        f"parameters. The limit for this machine's memory is {limit:,}. Lower these sizes.",
    )


def _memory_bytes() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    return physical if cap == resource.RLIM_INFINITY else min(physical, cap)
