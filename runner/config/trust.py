"""Which code a saved config may name. It may be a stranger's, and chooses the arguments of whatever it names."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from runner.config.arguments import locate
from runner.errors import UsageError, require
from runner.runs.migrate import moved
from runner.tasks.kinds import KINDS

# In each of these places, a config may name the classes that runner itself derives from the base class.
_BASE_CLASSES = {
    "tokenizer": "runner.data.tokenizers.base.Tokenizer",
    "padding": "runner.data.padding.Padding",
    "task": "runner.tasks.base.Task",
    "data": "runner.data.source.Source",
}
# A function has no base class that tells what it is for, so each is listed.
_FUNCTIONS = {
    "model": {f"runner.models.options.{name}" for name in ("recurrent", "transformer", "bag", "pretrained")},
    "sample": {f"runner.data.rows.samples.{name}" for name in ("write_comments", "write_molecules")},
}


def is_built_in(name: Any, place: str) -> bool:
    """Tell whether `name` is one of runner's own parts for this place in a config. No other package is imported."""
    name = moved(str(name))
    if place in _FUNCTIONS:
        return name in _FUNCTIONS[place]
    if not re.fullmatch(r"runner(\.[A-Za-z]\w*)+", name):
        return False
    try:
        target = locate(name, place)
    except UsageError:
        return False
    base: Any = locate(_BASE_CLASSES[place], place)
    if not inspect.isclass(target) or not target.__module__.startswith("runner."):
        return False
    return base in target.__mro__[1:] and not inspect.isabstract(target)


def refuse_foreign_code(config: Mapping[str, Any], sections: tuple[str, ...]) -> None:
    """Refuse a config that names other code than runner's in these sections, or as its task or padding.eval."""
    data = config["data"]
    named = [(config[section].get("_target_"), section) for section in sections]
    if isinstance(evaluation := config["padding"].get("eval"), dict) and "_target_" in evaluation:
        named.append((evaluation["_target_"], "padding"))
    if "data" in sections:
        sources = data.get("sources")
        for source in [data, *(sources.values() if isinstance(sources, dict) else [])]:
            named += [(source["sample"], "sample")] if isinstance(source, dict) and source.get("sample") else []
    task = data.get("task")
    if task is not None and str(task) not in KINDS:
        named.append((task.get("_target_") if isinstance(task, dict) else task, "task"))
    foreign = [str(name) for name, place in named if not is_built_in(name, place)]
    require(
        not foreign,
        f"This model needs code from outside runner: {', '.join(foreign)}. If you trust it, run from the folder "
        "that holds it, with --trust-code (in Python: trust_code=True).",
    )
