"""The `padding` and `refresh` sections as objects. A stage is a patch over the settings before it."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal

from runner.config.arguments import arguments_for, build_target, convert, locate, refuse_unknown, section
from runner.data.background import cores
from runner.data.feedback import asked_for
from runner.data.padding import Padding
from runner.data.refresh import NOT_STARTED, Refresh, Stage
from runner.data.streams.weights import SourceWeights
from runner.data.transforms.apply import OFFERED, Transform
from runner.data.transforms.batches import BatchTransform
from runner.errors import Between, Count, UsageError, require

_STAGED_KEYS = ("every_n_epochs", "transforms", "batch_transforms", "source_weights")
_REFRESH_KEYS = (*_STAGED_KEYS, "splits", "stages", "workers")
_STAGE_KEYS = ("epoch", "plateau", "padding", "data", *_STAGED_KEYS)
_MOST_WORKERS = 8
_NO_MODEL = (
    "asks for `model`, which only a transform of a whole window gets, as in `def mine(df, rng, model)`. If `model` is "
    "a setting of your own, give it a value beside the _target_."
)


def build_padding(values: Any, key: str = "padding") -> Padding:
    without_buckets = [f"runner.data.padding.{name}" for name in ("Fixed", "Longest", "Packed")]
    if section(values, key).get("_target_") in without_buckets:
        for name in ("buckets", "pad_to"):
            require(name not in values, f"{key}.{name} applies to padding=bucketed only.")
    padding = build_target(values, key, also=("eval",))
    require(isinstance(padding, Padding), f"{key}._target_ must name a subclass of runner.Padding.")
    return padding


def patched_padding(base: dict[str, Any], patch: Any, key: str) -> dict[str, Any]:
    patch = section(patch or {}, key)
    require("eval" not in patch, f"{key}.eval cannot apply: evaluation is padded in one way, under padding.eval.")
    if "_target_" in patch:  # another strategy keeps the settings that it has too
        accepted = inspect.signature(locate(patch["_target_"], f"{key}._target_")).parameters
        base = {name: value for name, value in base.items() if name in accepted}
    if patch.get("batch_size") is not None or patch.get("batch_tokens") is not None:
        base = {name: value for name, value in base.items() if name not in ("batch_size", "batch_tokens")}
    return base | patch


def build_eval_padding(config: dict[str, Any]) -> Padding:
    base = section(config.get("padding"), "padding")
    return build_padding(patched_padding(base, base.get("eval"), "padding.eval"), "padding.eval")


def _asks(function: Callable[..., Any], values: dict[str, Any], key: str, supplied: Collection[str]) -> tuple[str, ...]:
    """Name the feedback that the function is to be handed. A value from the config comes first."""
    free = [name for name in inspect.signature(function).parameters if name not in supplied]
    by_position = free[: len(convert(values.get("_args_", []), list, f"{key}._args_"))]
    return asked_for(function, given=[*supplied, *by_position, *values])


def _source_weights(values: Any, key: str) -> SourceWeights | None:
    if values is None:
        return None
    values = {"_target_": values} if isinstance(values, str) else section(values, key)
    function = locate(values.pop("_target_", None), f"{key}._target_")
    leading = list(inspect.signature(function).parameters)[:1]
    require(leading and leading[0] not in values, f"{key}: the function takes the weights first, as in f(weights).")
    asks = _asks(function, values, key, leading)
    require("model" not in asks, f"{key} {_NO_MODEL}")
    return SourceWeights(function, arguments_for(function, values, key, supplied=(*leading, *asks)), asks)


def _transform(values: Any, key: str, offered: tuple[str, ...]) -> Transform:
    values = {"_target_": values} if isinstance(values, str) else section(values, key)
    function = locate(values.pop("_target_", None), f"{key}._target_")
    leading = list(inspect.signature(function).parameters)[:2]
    require(
        len(leading) == 2 and leading[1] not in values,
        f"{key}: a transform takes two arguments first, as in f(row, rng).",
    )
    typed = None
    if "tokenizer" not in offered and "typed" not in inspect.signature(function).parameters:  # a batch has no cells
        typed = convert(values.pop("typed", None), bool | None, f"{key}.typed")
    wants_feedback = convert(values.pop("_feedback_", True), bool, f"{key}._feedback_")
    asks = _asks(function, values, key, (*leading, *offered)) if wants_feedback else ()
    made = Transform(function, arguments_for(function, values, key, supplied=(*leading, *offered, *asks)), typed, asks)
    require("model" not in asks or (made.takes != "row" and "tokenizer" not in offered), f"{key} {_NO_MODEL}")
    return made


def _batch_transform(values: Any, key: str) -> BatchTransform:
    values = {"_target_": values} if isinstance(values, str) else section(values, key)
    probability = convert(values.pop("probability", 1.0), Annotated[float, Between(0, 1)], f"{key}.probability")
    specs = {key: values}
    if "rotate" in values:
        refuse_unknown(values, ("rotate", "probability"), f"{key}.")
        specs = {f"{key}.rotate.{n}": entry for n, entry in enumerate(convert(values["rotate"], list, f"{key}.rotate"))}
        require(specs, f"{key}.rotate lists no transforms.")
    rotation = [_transform(spec, name, ("columns", "task", "tokenizer")) for name, spec in specs.items()]
    require(
        not any("loss" in transform.asks for transform in rotation),
        f"{key}: a batch transform can ask for `epoch` and `scores`, but not for `loss`. Ask in refresh.transforms, "
        "or give `loss` a value beside its _target_.",
    )
    return BatchTransform(rotation, probability)


def _stage(settings: dict[str, Any], key: str) -> Stage:
    def entries(name: str) -> list[tuple[Any, str]]:
        return [
            (entry, f"{key}.{name}.{n}")
            for n, entry in enumerate(convert(settings.get(name) or [], list, f"{key}.{name}"))
        ]

    return Stage(
        epoch=convert(settings["epoch"], int, f"{key}.epoch"),
        padding=build_padding(settings["padding"], "padding" if key == "refresh" else f"{key}.padding"),
        every_n_epochs=convert(
            settings.get("every_n_epochs") or 0, Annotated[int, Between(0)], f"{key}.every_n_epochs"
        ),
        transforms=[_transform(entry, name, OFFERED) for entry, name in entries("transforms")],
        batch_transforms=[_batch_transform(entry, name) for entry, name in entries("batch_transforms")],
        data=settings["data"],
        source_weights=_source_weights(settings.get("source_weights"), f"{key}.source_weights"),
        plateau=settings.get("plateau", 0),
    )


def _start(patch: dict[str, Any], key: str) -> dict[str, Any]:
    require(
        ("epoch" in patch) != ("plateau" in patch),
        f"{key} needs an `epoch` to start at, or else a `plateau`: a number of validations without a better score.",
    )
    if "epoch" in patch:
        return {"epoch": patch["epoch"], "plateau": 0}
    return {"epoch": NOT_STARTED, "plateau": convert(patch["plateau"], Count, f"{key}.plateau")}


def _refuse_idle_feedback(stages: list[Stage], splits: list[str]) -> None:
    """Refuse a transform that would only ever be handed what is known before training."""
    for stage in stages:
        for transform in stage.transforms:
            require(
                "loss" not in transform.asks or "train" in splits,
                f"{transform.name} asks for `loss`, which only training rows have. Add train to refresh.splits.",
            )
            require(
                "model" not in transform.asks or "val" not in splits,
                f"{transform.name} asks for `model`, which must not shape the rows that it is scored on. Set "
                "refresh.splits=[train].",
            )
            is_redrawn = any(other.every_n_epochs for other in stages if transform in other.transforms)
            if set(transform.asks) - {"model"} and stage.epoch == 0 and not is_redrawn:
                raise UsageError(
                    f"{transform.name} asks for `{transform.asks[0]}`, but the transforms are drawn once, before "
                    "training. Set refresh.every_n_epochs=1, or give that parameter a value beside its _target_."
                )


def _merged(base: Any, patch: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(patch, dict)):
        return patch
    return base | {name: _merged(base.get(name), value) for name, value in patch.items()}


def build_refresh(config: dict[str, Any], given: Collection[str], draws: str = "") -> Refresh:
    """`draws` is what the task's own field draws at each refresh."""
    refresh = section(config.get("refresh"), "refresh")
    refuse_unknown(refresh, _REFRESH_KEYS, "refresh.")
    settings = {**refresh, "epoch": 0, "padding": section(config.get("padding"), "padding"), "data": {}}
    stages = [_stage(settings, "refresh")]
    for number, patch in enumerate(convert(refresh.get("stages") or [], list, "refresh.stages")):
        key = f"refresh.stages.{number}"
        refuse_unknown(patch := section(patch, key), _STAGE_KEYS, f"{key}.")
        padding = patched_padding(settings["padding"], patch.get("padding"), f"{key}.padding")
        data = _merged(settings["data"], section(patch.get("data") or {}, f"{key}.data"))
        settings = {**settings, **patch, **_start(patch, key), "padding": padding, "data": data}
        stages.append(_stage(settings, key))

    names = convert(refresh.get("splits", ["train"]), list[Literal["train", "val", "validation"]], "refresh.splits")
    splits = ["train" if name == "train" else "val" for name in names]
    workers = convert(refresh.get("workers"), Annotated[int, Between(0)] | None, "refresh.workers")
    if any(stage.transforms for stage in stages):
        require(splits, "refresh.splits is empty, so the transforms would apply to nothing.")
        _refuse_idle_feedback(stages, splits)
    else:
        idle = {"every_n_epochs": stages[0].every_n_epochs and not draws, "splits": splits != ["train"]}
        for name, is_set in idle.items():
            require(
                not is_set or f"refresh.{name}" not in given,
                f"refresh.{name} cannot apply: there are no refresh.transforms. Add some, or pick refresh=augment.",
            )
    return Refresh(stages, splits, max(1, min(cores() - 1, _MOST_WORKERS)) if workers is None else workers)
