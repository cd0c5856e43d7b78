"""The parts that a run and its saved model both need: the source, the tokenizer, the task and the model."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from functools import partial
from typing import Annotated, Any

from runner.config.arguments import arguments_for, build_target, convert, instantiate, locate, section
from runner.data.cache import Cache
from runner.data.context import Context
from runner.data.encoding import Encoding
from runner.data.fields.needs import ModelNeeds
from runner.data.fields.target import TargetField
from runner.data.seen import Record
from runner.data.source import Source
from runner.data.tokenizers.base import Tokenizer
from runner.errors import Between, UsageError, nearest, require
from runner.models.options import needs_of
from runner.models.sizes import OFFERED, Sizes
from runner.tasks.kinds import KINDS, target_reader
from runner.tasks.settings import Generation, TaskSettings


def build_tokenizer(config: dict[str, Any]) -> Tokenizer:
    tokenizer = build_target(config.get("tokenizer"), "tokenizer", also=("fit_fraction",))
    require(isinstance(tokenizer, Tokenizer), "tokenizer._target_ must name a subclass of runner's Tokenizer.")
    return tokenizer


def _own_task(config: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """Return the class and settings under data.task, if it names a class and not a kind."""
    task = config["data"].get("task")
    if task is None or (isinstance(task, str) and task in KINDS):
        return None
    if isinstance(task, str) and "." not in task:
        raise UsageError(f"data.task={task} is no task. {nearest(task, KINDS)}")
    values = {"_target_": task} if isinstance(task, str) else section(task, "data.task")
    target = locate(values.pop("_target_", None), "data.task._target_")
    kind, field = getattr(target, "kind", None), getattr(target, "target_field", None)
    require(isinstance(kind, str), "data.task must name a subclass of runner.Task that has a `kind`.")
    require(
        kind in KINDS if field is None else isinstance(field, type) and issubclass(field, TargetField),
        f"data.task: a task of the kind '{kind}' needs a `target_field` that is a subclass of runner.TargetField. "
        f"These kinds come with one: {', '.join(KINDS)}.",
    )
    return target, arguments_for(target, values, "data.task", supplied=("encoding",), deferred=True)


def build_source(config: dict[str, Any], rows: Any = None, earlier: Record | None = None) -> Any:
    """Build the `data` section. `rows` was passed as `data=` from Python, and `earlier` is of the run's ancestors."""
    own = _own_task(config)
    reader = partial(target_reader, own=getattr(own[0], "target_field", None) if own else None)
    context = Context(Cache(config["cache_dir"]), rows=rows, target_reader=reader, earlier=earlier or Record())
    values = config["data"] | ({"task": own[0].kind} if own else {})
    target = locate(values.get("_target_"), "data._target_")
    if isinstance(target, type) and issubclass(target, Source):
        # The files of conf/data share their keys, and null leaves one unset, whether or not this parser takes it.
        values = {key: value for key, value in values.items() if value is not None}
    return build_target(values, "data", supplied={"context": context})


def task_maker(
    config: dict[str, Any], given: Collection[str] = (), with_own_metrics: bool = True
) -> Callable[[Encoding], Any]:
    own, settings = _own_task(config), task_settings(config, given, with_own_metrics)

    def make(encoding: Encoding) -> Any:
        kind, arguments = own or (locate(KINDS[encoding.task].task, "data.task"), {})
        task = kind(encoding, **instantiate(arguments))
        task.configure(settings)
        return task

    return make


def task_settings(config: dict[str, Any], given: Collection[str], with_own_metrics: bool = True) -> TaskSettings:
    """Build the sections that belong to the task, which are the fields of TaskSettings."""
    plain = [field for field in fields(TaskSettings) if field.name not in ("generate", "given")]
    sections = {field.name: convert(config.get(field.name) or {}, field.type, field.name) for field in plain}
    return TaskSettings(**sections, generate=build_generation(config, with_own_metrics), given=given)


def target_field_chooser(config: dict[str, Any]) -> Callable[[str], type[TargetField]]:
    """Return a function from the task's kind, which may be inferred from the data, to the class of its target field."""
    own = _own_task(config)
    named = getattr(own[0], "target_field", None) if own else None
    return lambda kind: named or KINDS[kind].target_field


def _model_section(config: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any], dict[str, str]]:
    """Return the target, its arguments, and model.inputs."""
    values = section(config.get("model"), "model")
    for key in ("freeze", "ignore_own_training"):  # they apply to any model, once that is built
        values.pop(key, None)
    inputs = convert(values.pop("inputs", None) or {}, dict[str, str], "model.inputs")
    target = locate(values.pop("_target_", None), "model._target_")
    return target, arguments_for(target, values, "model", supplied=OFFERED, deferred=True), inputs


def model_needs(config: dict[str, Any]) -> ModelNeeds:
    return needs_of(*_model_section(config)[:2])


def model_maker(config: dict[str, Any], to_train: bool = False) -> Callable[[Sizes], Any]:
    target, arguments, inputs = _model_section(config)
    frozen = convert(config["model"].get("freeze"), Annotated[int, Between(0)] | str | list[str] | None, "model.freeze")
    ignores_own_training = convert(config["model"].get("ignore_own_training", False), bool, "model.ignore_own_training")

    def make(sizes: Sizes) -> Any:
        import torch

        from runner.models.base import Model
        from runner.models.parameters import freeze
        from runner.models.pretrained.speed import speed_up
        from runner.models.user_model import UserModel, refuse_own_training

        wanted = inspect.signature(target).parameters
        offered = {name: value for name, value in sizes.offered().items() if name in wanted}
        model = target(**offered | instantiate(arguments))  # only now, so that nested modules start from the seed
        require(
            isinstance(model, torch.nn.Module), f"model._target_ gave a {type(model).__name__}, not a torch.nn.Module."
        )
        require(not inputs or not isinstance(model, Model), "model.inputs applies to a module of your own only.")
        model = model if isinstance(model, Model) else UserModel(model, inputs)
        if to_train and not ignores_own_training:
            refuse_own_training(model)
        if to_train and frozen is not None:
            freeze(model, frozen)
        trainer = config.get("trainer", {})
        if trainer.get("shortcuts", True) and not trainer.get("compile"):  # the compiler finds shortcuts of its own
            speed_up(model)
        return model

    return make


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
