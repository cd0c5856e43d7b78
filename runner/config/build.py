"""A resolved config as objects. Every key is checked here, before anything slow is imported or any folder made."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from runner.config.arguments import (
    arguments_for,
    build,
    build_target,
    convert,
    instantiate,
    locate,
    refuse_unknown,
    section,
)
from runner.config.generation import build_generation
from runner.config.loggers import build_loggers
from runner.config.optim import build_optim
from runner.config.refresh import build_eval_padding, build_refresh
from runner.data.cache import Cache
from runner.data.context import Context
from runner.data.corpus import Corpus
from runner.data.encoding import Encoding
from runner.data.fields.target import TargetField
from runner.data.tokenizers.base import Tokenizer
from runner.errors import Between, UsageError, nearest, require
from runner.models.options import needs_of
from runner.models.sizes import OFFERED, Sizes
from runner.runs.folder import flatten
from runner.tasks.classification.calibration import Calibrate
from runner.tasks.classification.loss import ClassLoss
from runner.tasks.kinds import KINDS
from runner.training.experiment import Experiment, Source
from runner.training.settings import Baseline, Checkpointing, Monitor, Sampling, TrainerSettings

_SECTIONS = (
    "data",
    "tokenizer",
    "padding",
    "refresh",
    "model",
    "optim",
    "trainer",
    "monitor",
    "checkpoint",
    "samples",
    "logger",
)
TOP_LEVEL = (
    "format",
    "seed",
    "name",
    "init_from",
    "cache_dir",
    *_SECTIONS,
    "loss",
    "baseline",
    "calibrate",
    "generate",
    "callbacks",
    "experiment",
    "choice",
)
_PADDING_OF_TEXT = [
    f"padding.{key}"
    for key in ["max_length", "side", "truncate", "mask", "min_width", "multiple_of", "buckets", "pad_to", "eval"]
]
_MODEL_OF_TEXT = [
    *(f"model.{key}" for key in ("name", "cell", "embedding", "hidden", "layers", "heads")),
    *(f"model.{key}" for key in ("dropout", "bidirectional", "pooling", "vectors", "ngram_heads")),
]
_AUTO_SMOOTHING = 0.1
_TASKS_THAT_WRITE = ("seq2seq", "chat")
_BATCH_LIMITS = "would score or train on a biased part, since batches are sorted. Use data.limit or trainer.max_steps."
_INSTEAD_OF_TRAINER_KEY = {
    **dict.fromkeys(("limit_train_batches", "limit_val_batches", "limit_test_batches"), _BATCH_LIMITS),
    "callbacks": "is a section of its own. Use callbacks.NAME._target_.",
    "reload_dataloaders_every_n_epochs": "is set by the run. Use refresh.every_n_epochs.",
    "default_root_dir": "is set by the run. Use hydra.run.dir.",
}


def build_experiment(config: dict[str, Any], given: Collection[str] = ()) -> Experiment:
    """Check every key of a config, and build its objects.

    `given` are the keys that the user set. Some keys are refused where they cannot apply only if they were given.
    """
    for name in config.keys() - set(TOP_LEVEL):  # lr=0.1, epochs=3
        inner = [key for key in flatten(config) if re.search(rf"^\w+\.(\w+_)?{re.escape(name)}$", key)]
        require(not inner, f"{name} is not a key. Did you mean {' or '.join(map(repr, inner[:4]))}?")
    refuse_unknown(config, TOP_LEVEL, "")
    require(
        not isinstance(config.get("experiment"), Mapping),
        "`experiment` has no keys of its own. Pick a file with experiment=NAME, and begin that file with the line: "
        "# @package _global_",
    )
    for key in ("name", "experiment", "init_from"):
        convert(config.get(key), str | None, key)
    sections = {name: section(config.get(name), name) for name in _SECTIONS}
    for name, instead in _INSTEAD_OF_TRAINER_KEY.items():
        require(name not in sections["trainer"], f"trainer.{name} {instead}")
    asks_for_steps = "trainer.auto_steps" in given and sections["trainer"].get("auto_steps") is not None
    require(
        not asks_for_steps or sections["trainer"].get("max_epochs") == "auto",
        "trainer.auto_steps cannot apply without trainer.max_epochs=auto.",
    )
    fit_fraction = convert(sections["tokenizer"].get("fit_fraction", 1.0), float, "tokenizer.fit_fraction")
    require(0 < fit_fraction <= 1, "tokenizer.fit_fraction is a share of the training rows: above 0, and 1 at most.")
    tokenizer = build_tokenizer(config)
    require(fit_fraction == 1 or tokenizer.learns, "tokenizer.fit_fraction cannot apply: this tokenizer is not fitted.")
    return Experiment(
        seed=convert(config.get("seed"), Annotated[int, Between(0)], "seed"),
        cache=Cache(convert(config.get("cache_dir"), str, "cache_dir")),
        tokenizer=tokenizer,
        fit_fraction=fit_fraction,
        refresh=build_refresh(config, given),
        eval_padding=build_eval_padding(config),
        optim=build_optim(config, given),
        trainer=build(TrainerSettings, sections["trainer"], "trainer"),
        monitor=build(Monitor, sections["monitor"], "monitor"),
        checkpoint=build(Checkpointing, sections["checkpoint"], "checkpoint"),
        samples=build(Sampling, sections["samples"], "samples"),
        calibrate=build(Calibrate, config.get("calibrate") or {}, "calibrate"),
        baseline=build(Baseline, section(config.get("baseline") or {}, "baseline"), "baseline"),
        logger=build_loggers(sections["logger"]),
        source=build_source(config),
        make_task=task_maker(config, given),
        make_model=model_maker(config, to_train=True),
        make_callbacks=callbacks_maker(config),
        make_strategy=strategy_maker(config),
        model_needs=needs_of(*_model_section(config)[:2]),
        target_field=target_field_chooser(config),
    )


def refuse_what_cannot_apply(config: dict[str, Any], given: Collection[str], corpus: Corpus) -> None:
    """Refuse the given keys that have no effect on this data, which can be told only once it is open."""
    built_in = str(config["model"].get("_target_")).startswith("runner.")
    for key in sorted(given):
        group = key.partition(".")[0]
        require(
            group != "samples" or corpus.task == "language_model",
            f"{key} cannot apply: only language models write samples.",
        )
        require(
            group != "generate" or corpus.task in _TASKS_THAT_WRITE,
            f"{key} cannot apply: only data=seq2seq and data=chat decode their held-out rows.",
        )
        has_tokens = corpus.columns.text or target_field_chooser(config)(corpus.task).uses_tokenizer
        is_for_text = group == "tokenizer" or key in _PADDING_OF_TEXT or (built_in and key in _MODEL_OF_TEXT)
        require(has_tokens or not is_for_text, f"{key} cannot apply: the data has no text.")


def build_tokenizer(config: dict[str, Any]) -> Tokenizer:
    tokenizer = build_target(config.get("tokenizer"), "tokenizer", also=("fit_fraction",))
    require(isinstance(tokenizer, Tokenizer), "tokenizer._target_ must name a subclass of runner's Tokenizer.")
    return tokenizer


def _deferred(values: Any, key: str) -> Callable[[], Any]:
    """Check a section's keys against its `_target_`, and return a function that builds it."""
    arguments = section(values, key)
    target = locate(arguments.pop("_target_", None), f"{key}._target_")
    return partial(_construct, key, target, arguments_for(target, arguments, key))


def _construct(key: str, target: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Build an object, and show Lightning's objections as a message. An error in a user's class keeps its traceback."""
    try:
        return target(**arguments)
    except Exception as error:
        if not target.__module__.startswith("pytorch_lightning."):
            raise
        raise UsageError(f"{key}: {error}") from None


def callbacks_maker(config: dict[str, Any]) -> Callable[[], list[Any]]:
    named = section(config.get("callbacks") or {}, "callbacks")
    require("_target_" not in named, "callbacks._target_: each callback has a name, as in callbacks.mine._target_.")
    for name, values in named.items():
        pick = "callbacks=ema" if name == "ema" else f"callbacks.{name}._target_=my_module.Mine"
        require(
            not isinstance(values, Mapping) or "_target_" in values,
            f"callbacks.{name} has settings, but the run has no such callback. Add {pick}",
        )
    makers = [_deferred(values, f"callbacks.{name}") for name, values in named.items() if values is not None]
    return lambda: [make() for make in makers]


def strategy_maker(config: dict[str, Any]) -> Callable[[], Any]:
    strategy = config["trainer"].get("strategy", "auto")
    return (lambda: None) if isinstance(strategy, str) else _deferred(strategy, "trainer.strategy")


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


def build_source(config: dict[str, Any], rows: Any = None) -> Source:
    """Build the `data` section. `rows` is what was passed as `data=` from Python."""
    own = _own_task(config)
    context = Context(Cache(config["cache_dir"]), rows=rows)
    values = config["data"] | ({"task": own[0].kind} if own else {})
    source: Source = build_target(values, "data", supplied={"context": context})
    return source


def task_maker(
    config: dict[str, Any], given: Collection[str] = (), with_own_metrics: bool = True
) -> Callable[[Encoding], Any]:
    generation = build_generation(config, with_own_metrics)
    own = _own_task(config)
    values = section(config.get("loss") or {}, "loss")
    is_auto = values.get("label_smoothing") == "auto"
    settings = build(ClassLoss, values | ({"label_smoothing": 0.0} if is_auto else {}), "loss")

    def make(encoding: Encoding) -> Any:
        kind, arguments = own or (locate(KINDS[encoding.task].task, "data.task"), {})
        task = kind(encoding, **instantiate(arguments))
        # Smoothing would put a floor under a rare flag's probability, and a user's task has the loss that they wrote.
        smooths = is_auto and not own and encoding.task == "multiclass"
        class_loss = replace(settings, label_smoothing=_AUTO_SMOOTHING) if smooths else settings
        for key, value in vars(class_loss).items():  # a default is meant for the tasks that take it
            require(
                task.takes_class_loss or not value or f"loss.{key}" not in given,
                f"loss.{key} cannot apply: it is for class labels, and this {task.kind} task has a loss of its own.",
            )
        if task.takes_class_loss:
            task.class_loss = class_loss
        if hasattr(task, "use_generation"):
            task.use_generation(generation)
        return task

    return make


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


def model_maker(config: dict[str, Any], to_train: bool = False) -> Callable[[Sizes], Any]:
    target, arguments, inputs = _model_section(config)
    frozen = convert(config["model"].get("freeze"), Annotated[int, Between(0)] | str | list[str] | None, "model.freeze")
    ignores_own_training = convert(config["model"].get("ignore_own_training", False), bool, "model.ignore_own_training")

    def make(sizes: Sizes) -> Any:
        import torch

        from runner.models.base import Model
        from runner.models.freezing import freeze
        from runner.models.pretrained.speed import speed_up
        from runner.models.user_model import WholeModel, refuse_own_training

        wanted = inspect.signature(target).parameters
        offered = {name: value for name, value in sizes.offered().items() if name in wanted}
        model = target(**offered | instantiate(arguments))  # only now, so that nested modules start from the seed
        require(
            isinstance(model, torch.nn.Module), f"model._target_ gave a {type(model).__name__}, not a torch.nn.Module."
        )
        require(not inputs or not isinstance(model, Model), "model.inputs applies to a module of your own only.")
        model = model if isinstance(model, Model) else WholeModel(model, inputs)
        if to_train and not ignores_own_training:
            refuse_own_training(model)
        if to_train and frozen is not None:
            freeze(model, frozen)
        trainer = config.get("trainer", {})
        if trainer.get("shortcuts", True) and not trainer.get("compile"):  # the compiler finds shortcuts of its own
            speed_up(model)
        return model

    return make
