"""Fields as the JSON values of encoding.json, and back. Format 1, which had no list of fields, is migrated."""

import importlib
import sys
from typing import Any

from runner.data.fields.base import Field
from runner.errors import UsageError
from runner.runs.migrate import moved

_PACKAGE = "runner.data.fields."


def store_field(field: Field) -> dict[str, Any]:
    return {"class": f"{type(field).__module__}.{type(field).__name__}", "state": field.state()}


def restore_field(stored: dict[str, Any]) -> Field:
    """Build a field from its state.

    A model may be a stranger's, so only our own fields are imported. Any other came in with its task.
    """
    module_name, _, name = moved(stored["class"]).rpartition(".")
    is_ours = module_name.startswith((_PACKAGE, "runner.tasks."))
    module = importlib.import_module(module_name) if is_ours else sys.modules.get(module_name)
    kind = getattr(module, name, None)
    if not (isinstance(kind, type) and issubclass(kind, Field)):
        raise UsageError(
            f"This model was trained with the field {stored['class']}, which the module of its task no longer defines "
            "or imports. Put it back under that name."
        )
    return kind.from_state(stored["state"])


def fields_of_format_1(saved: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the stored fields that mean what this format 1 encoding meant, with the target last."""
    columns, target, speech = saved["columns"], saved["target"], saved.get("speech")

    def field(kind: str, names: list[str], /, **state: Any) -> dict[str, Any]:
        return {"class": _PACKAGE + kind, "state": {"columns": names, **state}}

    if saved["task"] == "language_model":
        return [field("next_token.NextTokenField", [], labels=[], text=columns["text"][0])]
    if speech:
        return [
            field("audio.AudioField", columns["audio"], kind=speech["kind"], features=speech["features"]),
            field("transcript.TranscriptField", columns["target"], labels=[], normalizer=speech["normalizer"]),
        ]
    inputs = [field("text.TextField", [name]) for name in columns["text"]]
    if columns["categorical"]:
        inputs.append(field("category.CategoryField", columns["categorical"], **saved["categories"]))
    if columns["numeric"]:
        inputs.append(field("number.NumberField", columns["numeric"], **saved["quantiles"]))
    if saved["task"] == "regression":
        kind, keys = "quantity.QuantityField", ["labels", "log", "mean", "scale"]
    else:
        kind = "label.ClassField" if target["named_classes"] else "label.FlagsField"
        keys = ["labels", "rates", "class_weights"]
    return [*inputs, field(kind, columns["target"], **{key: target[key] for key in keys})]
