"""The `generate` section as an object, with the user's own metrics."""

import inspect
from collections.abc import Mapping
from typing import Any

from runner.config.arguments import arguments_for, convert, locate, section
from runner.errors import UsageError, require
from runner.tasks.answers.settings import Generation


def build_generation(config: Mapping[str, Any], with_own_metrics: bool) -> Generation:
    """Build the `generate` section. An untrusted saved model goes without its own metrics, which are code."""
    values = section(config.get("generate") or {}, "generate")
    named = convert(values.pop("metrics", None) or {}, dict[str, str], "generate.metrics")
    generation = Generation(**arguments_for(Generation, values, "generate", also=("metrics",)))
    require(
        generation.rows != 0 or not named,
        "generate.metrics cannot apply with generate.rows=0, which decodes nothing. Remove one of them.",
    )
    if not with_own_metrics:
        return generation
    for name, path in named.items():
        key = f"generate.metrics.{name}"
        function = generation.metrics[name] = locate(path, key)
        try:
            inspect.signature(function).bind([], [])
        except TypeError:
            raise UsageError(f"{key}={path} has to be a function like `def {name}(outputs, references)`.") from None
    return generation
