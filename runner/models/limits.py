"""Refuses a built-in model that cannot fit in memory, before building it takes all there is."""

import os
import resource
from collections.abc import Mapping
from typing import Any

from runner.errors import require

MOST_LAYERS = 1000
_BYTES_A_PARAMETER = 8  # a weight, and the copy of it that saving or loading makes


def refuse_huge_model(settings: Mapping[str, Any], vocab_size: int, num_outputs: int) -> None:
    """`settings` are those of an option in conf/model. Only its large matrices are counted, so this errs low."""
    given = {key: settings[key] for key in ("embedding", "hidden", "layers", "head_hidden") if settings.get(key)}
    hidden, layers = given.get("hidden", 0), given.get("layers", 1)
    embedding = given.get("embedding", hidden)
    require(layers <= MOST_LAYERS, f"model.layers={layers} is over the limit of {MOST_LAYERS:,}. Lower it.")
    matrices_a_layer = 12 if "heads" in settings else 3  # a transformer's, or a GRU's in one direction
    parameters = (vocab_size + hidden) * embedding + layers * matrices_a_layer * hidden**2
    parameters += given.get("head_hidden", 0) * ((hidden or embedding) + num_outputs)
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
