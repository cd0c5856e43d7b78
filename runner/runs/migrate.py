"""The one door for old runs: it turns what an earlier release stored into what today's code reads.

Every stored file carries a format number, which writers get from `stamped`. Only this module looks at it. Each
function returns a new value, and leaves the file as it is. docs/architecture.md says which change needs which step.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from runner.errors import require

_FORMAT = 3
_RELEASE_1_CONF = Path(__file__).with_name("release_1_conf.json")  # it must never change

Stored = Mapping[str, Any]


# The stamp


def stamped(values: Stored, like: Stored | None = None) -> dict[str, Any]:
    """Return the values with today's format number, or with that of the stored file that they were made from."""
    number = _FORMAT if like is None else _format_of(like)
    return {"format": number} | {key: value for key, value in values.items() if key != "format"}


def refuse_newer(stored: Stored, path: Path) -> None:
    number = _format_of(stored)
    require(number <= _FORMAT, f"{path} has format {number}, and this runner reads up to {_FORMAT}. Upgrade runner.")


def _format_of(stored: Stored) -> int:
    return int(stored.get("format", 1))  # release 1's configs have no number


# Moved classes. Stored files, and users' own YAML files, name a class or function by the module that it was in.

_MOVED_MODULES = {
    "runner.data.encoders.backoff": "runner.data.tokenizers.backoff",
    "runner.data.encoders.subwords": "runner.data.tokenizers.subwords",
    "runner.data.encoders.vocabulary": "runner.data.tokenizers.vocabulary",
    "runner.data.fields.answer": "runner.tasks.answers.prompted",
    "runner.data.fields.decoder": "runner.tasks.answers.decoder",
    "runner.data.fields.label": "runner.tasks.classification.target",
    "runner.data.fields.next_token": "runner.tasks.language_model.target",
    "runner.data.fields.quantity": "runner.tasks.regression.target",
    "runner.data.fields.seq2seq": "runner.tasks.answers.target",
    "runner.data.fields.tags": "runner.tasks.tagging.target",
    "runner.data.fields.transcript": "runner.tasks.ctc.target",
    "runner.data.fields.whisper": "runner.tasks.answers.whisper",
    "runner.tasks.classify": "runner.tasks.classification.task",
    "runner.tasks.ctc": "runner.tasks.ctc.task",
    "runner.tasks.language_model": "runner.tasks.language_model.task",
    "runner.tasks.regress": "runner.tasks.regression.task",
    "runner.tasks.seq2seq": "runner.tasks.answers.task",
    "runner.tasks.tagging": "runner.tasks.tagging.task",
}
# Single names, whole on both sides. They go before their module's line above.
_MOVED_NAMES = {"runner.data.fields.tags.WordsField": "runner.data.fields.words.WordsField"}


def moved(name: str) -> str:
    """Return today's name for a class or function that an earlier release named."""
    module, _, attribute = name.rpartition(".")
    return _MOVED_NAMES.get(name) or (f"{_MOVED_MODULES[module]}.{attribute}" if module in _MOVED_MODULES else name)


def with_todays_names(value: Any) -> Any:
    """Return a copy of plain values, with every name of ours as it is today."""
    if isinstance(value, Mapping):
        return {key: with_todays_names(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_todays_names(inner) for inner in value]
    return moved(value) if isinstance(value, str) else value


# Configs


@dataclass(frozen=True)
class _Added:
    """A key that came with the format `since`, and the `value` under which an older run behaves as it did.

    With `targets`, the key belongs only in a section whose `_target_` starts with one of these names of today.
    """

    since: int
    key: str
    value: Any
    targets: tuple[str, ...] = ("",)


# The first line that fits a run gives the value.
_ADDED_KEYS = [
    _Added(2, "optim.boost_new_layers", False),
    _Added(2, "optim.follow_max_time", False),
    _Added(2, "trainer.shortcuts", False),
    _Added(3, "optim.boost_new_layers", True),
    _Added(3, "optim.follow_max_time", True),
    _Added(3, "trainer.shortcuts", True),
]


def config(stored: Stored) -> dict[str, Any]:
    """Return a config in today's keys and names. It is a stored one, or was composed from a stored conf/."""
    number, todays = _format_of(stored), with_todays_names(stored)
    if number == 1:
        _keep_own_code_as_in_format_1(todays)
    for added in _ADDED_KEYS:
        if number < added.since:
            _add(added, todays)
    return stamped(todays)


def _add(added: _Added, section: Any) -> None:
    *path, name = added.key.split(".")
    for part in path:
        section = section.get(part) if isinstance(section, dict) else None
    if isinstance(section, dict) and str(section.get("_target_", "")).startswith(added.targets):
        section.setdefault(name, with_todays_names(added.value))


def _keep_own_code_as_in_format_1(value: Any, key: str = "") -> None:
    """Release 1 built no nested `_target_`, gave a transform no feedback, and let a model have its own `loss`."""
    if isinstance(value, list):
        for place, inner in enumerate(value):
            if key in ("transforms", "batch_transforms", "rotate") and isinstance(inner, str) and _is_own(inner):
                value[place] = {"_target_": inner}
            _keep_own_code_as_in_format_1(value[place], key)
    elif isinstance(value, dict) and not _is_own(value.get("_target_")):
        for name, inner in value.items():
            _keep_own_code_as_in_format_1(inner, name)
    elif isinstance(value, dict):
        if any("'_target_'" in repr(inner) for inner in value.values()):
            value.setdefault("_recursive_", False)
        if key in ("transforms", "batch_transforms", "rotate"):
            value.setdefault("_feedback_", False)
        if key == "model":
            value.setdefault("ignore_own_training", True)


def _is_own(target: Any) -> bool:
    return isinstance(target, str) and not target.startswith("runner.")


def built_in_snapshot(stored: Stored) -> Path | None:
    """Return the conf/ that a run or sweep began with, given its config or record, if its release stored none."""
    return _RELEASE_1_CONF if _format_of(stored) == 1 else None


# Encodings


def encoding(stored: Stored) -> dict[str, Any]:
    """Return the values of an encoding.json with today's list of fields."""
    fields = _fields_of_format_1(stored) if _format_of(stored) == 1 else stored["fields"]
    return stamped({**stored, "fields": [field | {"class": moved(field["class"])} for field in fields]})


def _fields_of_format_1(saved: Stored) -> list[dict[str, Any]]:
    """Return the stored fields that mean what this format 1 encoding meant, with the target last."""
    columns, target, speech = saved["columns"], saved["target"], saved.get("speech")

    def field(kind: str, names: list[str], /, **state: Any) -> dict[str, Any]:
        return {"class": f"runner.data.fields.{kind}", "state": {"columns": names, **state}}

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


# Weights and checkpoints


def weights(named: Stored, stored_with: Stored, config: Stored) -> dict[str, Any]:
    """Return weights under today's names. `stored_with` is their checkpoint or model.json, and `config` their run's."""
    return {_weight_name(name, _format_of(stored_with), config): value for name, value in named.items()}


def _weight_name(name: str, number: int, config: Stored) -> str:
    return name


def checkpoint(stored: Stored) -> dict[str, Any]:
    """Return a checkpoint as it would be written today. Its checksums are of the file, so check them before this."""
    todays = _checkpoint_of_format_1(stored) if _format_of(stored) == 1 else dict(stored)
    settings = config(json.loads(stored.get("settings", "{}")))
    for key in ("state_dict", "current_model_state", "frozen_state_dict", "frozen_current_model_state"):
        if key in todays:
            todays[key] = weights(todays[key], stored, settings)
    return stamped(todays | {"settings": json.dumps(settings)})


def _checkpoint_of_format_1(stored: Stored) -> dict[str, Any]:
    """Add what Lightning looks for. Such a run had no callbacks, and kept the loss scale in its own state."""
    run = dict(stored["run"])
    added = {"pytorch-lightning_version": metadata.version("pytorch-lightning"), "lr_schedulers": []}
    if loss_scaling := run.pop("loss_scaling"):
        added["MixedPrecision"] = loss_scaling
    if run["validation_due"] or run["position"]["epoch_steps"]:
        run["open_epoch"] = run["epoch"]
    # Every group peaked at optim.lr, even if the user's own optimizer had given it another rate.
    peak = {"initial_lr": json.loads(stored["settings"])["optim"]["lr"]}
    optimizers = [
        state | {"param_groups": [group | peak for group in state["param_groups"]]}
        for state in stored.get("optimizer_states", [])
    ]
    return {**stored, **added, "run": run, "optimizer_states": optimizers}
