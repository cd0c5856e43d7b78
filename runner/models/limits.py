"""Refuses a built-in model that cannot fit in memory, before building it takes all there is."""

import os
import resource

from runner.errors import require
from runner.models.sizes import Sizes

MOST_LAYERS = 1000
_BYTES_A_PARAMETER = 8  # a weight, and the copy of it that saving or loading makes


def refuse_huge_model(sizes: Sizes, matrices_a_layer: int = 3, **settings: int | None) -> None:
    """Count only the large matrices, of which a GRU's layer has three, so that no model that fits is refused."""
    given = {key: value for key, value in settings.items() if value}
    hidden, layers = given.get("hidden", 0), given.get("layers", 1)
    embedding = given.get("embedding", hidden)
    require(layers <= MOST_LAYERS, f"model.layers={layers} is over the limit of {MOST_LAYERS:,}. Lower it.")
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
