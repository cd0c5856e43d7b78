"""A config as the objects of a training run. Every key is checked before a slow import, or any folder is made."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Annotated, Any, Literal, cast

from runner.config.arguments import (
    arguments_for,
    build,
    convert,
    locate,
    refuse_unknown,
    section,
)
from runner.config.build import (
    build_source,
    build_tokenizer,
    model_maker,
    model_needs,
    target_field_chooser,
    task_maker,
)
from runner.config.compose import SECTIONS, TOP_LEVEL
from runner.config.refresh import build_eval_padding, build_refresh
from runner.console import notice
from runner.data.cache import Cache
from runner.data.corpus import Corpus
from runner.errors import Between, UsageError, require
from runner.runs.folder import flatten
from runner.tasks.kinds import check_section
from runner.training.experiment import Experiment
from runner.training.loggers import AnyLightningLogger, Logger, Loggers
from runner.training.loop.optim import Optim, Scheduler
from runner.training.objectives import OFFERED, Objective
from runner.training.settings import Checkpointing, Monitor, TrainerSettings, refuse_other_lightning

_PADDING_OF_TEXT = [
    f"padding.{key}"
    for key in ["max_length", "side", "truncate", "mask", "min_width", "multiple_of", "buckets", "pad_to", "eval"]
]
_MODEL_OF_TEXT = [
    *(f"model.{key}" for key in ("name", "cell", "embedding", "hidden", "layers", "heads")),
    *(f"model.{key}" for key in ("dropout", "bidirectional", "pooling", "vectors", "ngram_heads")),
]
_BATCH_LIMITS = "would score or train on a biased part, since batches are sorted. Use data.limit or trainer.max_steps."
_INSTEAD_OF_TRAINER_KEY = {
    **dict.fromkeys(("limit_train_batches", "limit_val_batches", "limit_test_batches"), _BATCH_LIMITS),
    "callbacks": "is a section of its own. Use callbacks.NAME._target_.",
    "reload_dataloaders_every_n_epochs": "is set by the run. Use refresh.every_n_epochs.",
    "default_root_dir": "is set by the run. Use hydra.run.dir.",
}
_SCHEDULE = "optim.schedule"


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
    for key in ("name", "experiment", "init_from", "fork_from"):
        convert(config.get(key), str | None, key)
    how = convert(config.get("init_weights", "earlier"), Literal["earlier", "fitting", "random"], "init_weights")
    require(how == "earlier" or config.get("init_from"), "init_weights cannot apply without an init_from.")
    sections = {name: section(config.get(name), name) for name in SECTIONS}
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
    source = build_source(config)
    return Experiment(
        seed=convert(config.get("seed"), Annotated[int, Between(0)], "seed"),
        cache=Cache(convert(config.get("cache_dir"), str, "cache_dir")),
        tokenizer=tokenizer,
        fit_fraction=fit_fraction,
        refresh=build_refresh(config, given, getattr(getattr(source, "target_reader", None), "draws", "")),
        eval_padding=build_eval_padding(config),
        optim=build_optim(config, given),
        objective=build_objective(config),
        trainer=build(TrainerSettings, sections["trainer"], "trainer"),
        monitor=build(Monitor, sections["monitor"], "monitor"),
        checkpoint=build(Checkpointing, sections["checkpoint"], "checkpoint"),
        logger=build_loggers(sections["logger"]),
        source=source,
        make_task=task_maker(config, given),
        make_model=model_maker(config, to_train=True),
        make_callbacks=callbacks_maker(config),
        make_strategy=strategy_maker(config),
        model_needs=model_needs(config),
        target_field=target_field_chooser(config),
    )


def refuse_what_cannot_apply(config: dict[str, Any], given: Collection[str], corpus: Corpus) -> None:
    """Refuse the given keys that have no effect on this data, which can be told only once it is open."""
    built_in = str(config["model"].get("_target_")).startswith("runner.")
    field = target_field_chooser(config)(corpus.task)
    has_tokens = corpus.columns.text or field.uses_tokenizer
    is_drawn_once = not config["refresh"].get("every_n_epochs") and not config["refresh"].get("stages")
    if field.draws and is_drawn_once and not {"refresh", "refresh.every_n_epochs"} & set(given):
        notice(f"Every epoch has the same {field.draws}. For new ones in each, set refresh.every_n_epochs=1.")
    for key in sorted(given):
        check_section(key, field)
        group = key.partition(".")[0]
        is_for_sequences = key in _PADDING_OF_TEXT or (built_in and key in _MODEL_OF_TEXT)
        is_for_text = group == "tokenizer" or (is_for_sequences and not corpus.columns.audio)
        require(has_tokens or not is_for_text, f"{key} cannot apply: the data has no text.")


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


def build_objective(config: Mapping[str, Any]) -> Objective | None:
    if not (values := section(config.get("objective") or {}, "objective")):
        return None
    require("_target_" in values, "The run has no objective to set. Add objective=rdrop or objective._target_.")
    function = locate(name := values.pop("_target_"), "objective._target_")
    asks = tuple(key for key in OFFERED if key in inspect.signature(function).parameters and key not in values)
    require(
        not inspect.isclass(function) and {"forward", "batch"} <= set(asks),
        f"objective._target_={name} has to be a function like `def mine(forward, task_loss, batch)`.",
    )
    require(
        "model" not in asks or config["trainer"].get("strategy") != "fsdp",
        f"The objective {name} asks for `model`, of which trainer.strategy=fsdp gives each rank only a shard. Return "
        "that term from the model as its `extra_loss`, or set trainer.strategy=ddp.",
    )
    of_task_loss = {f"loss.{key}": value for key, value in (config.get("loss") or {}).items() if value != "auto"}
    for key, value in {**of_task_loss, "data.class_weights": config["data"].get("class_weights")}.items():
        require(not value or "task_loss" in asks, f"{key} cannot apply: the objective {name} takes no `task_loss`.")
    return Objective(name, partial(function, **arguments_for(function, values, "objective", supplied=asks)), asks)


def build_optim(config: Mapping[str, Any], given: Collection[str]) -> Optim:
    values = section(config.get("optim"), "optim")
    schedule = values.pop("schedule", None)
    if lr_is_auto := values.get("lr") == "auto":
        del values["lr"]
    optim = Optim(**arguments_for(Optim, values, "optim", also=("schedule",)))
    optim.lr_is_auto = lr_is_auto
    if not optim.optimizer.startswith("torch.") and optim.optimizer.count(":") == 0:
        locate(optim.optimizer, "optim.optimizer")  # imported now, so that its code/* hash is recorded
    sets_warmup = "optim.warmup" in given and optim.warmup > 0
    require(
        optim.warmup_steps is None or not sets_warmup,
        "optim.warmup cannot apply, since optim.warmup_steps takes its place. Set only one of them.",
    )
    require(
        optim.follow_max_time or "optim.follow_max_time" not in given or config["trainer"].get("max_time"),
        "optim.follow_max_time cannot apply without a trainer.max_time.",
    )
    if schedule is not None:
        sets_decay = "optim.decay" in given and optim.decay != "none"
        for key, is_set in {"warmup": sets_warmup, "warmup_steps": optim.warmup_steps, "decay": sets_decay}.items():
            require(not is_set, f"optim.{key} cannot apply, since {_SCHEDULE} takes its place. Set only one of them.")
        optim.schedule = _build_schedule({"_target_": schedule} if isinstance(schedule, str) else schedule)
    return optim


def _build_schedule(schedule: Any) -> Callable[[float], float] | Scheduler:
    values = section(schedule, _SCHEDULE)
    name = values.pop("_target_", None)
    target = locate(name, f"{_SCHEDULE}._target_")
    values.pop("_partial_", None)  # Hydra's way to say that the optimizer comes later, as it always does here
    parameters = inspect.signature(target).parameters
    if "optimizer" in parameters:
        interval = convert(values.pop("interval", "step"), Literal["step", "epoch"], f"{_SCHEDULE}.interval")
        as_written = values | {"_recursive_": False}  # inner schedulers need the optimizer, which comes later
        arguments = arguments_for(target, as_written, _SCHEDULE, supplied=("optimizer",), also=("interval",))
        return Scheduler(
            name, lambda optimizer: target(optimizer=optimizer, **_with_objects(arguments, optimizer)), interval
        )
    if inspect.isclass(target):
        function: Any = target(**arguments_for(target, values, _SCHEDULE))
        require(
            callable(function), f"{_SCHEDULE}={name} needs a __call__(self, done), or a parameter named `optimizer`."
        )
        return cast(Callable[[float], float], function)
    require(
        parameters, f"{_SCHEDULE}={name} has to take the share of the run that is done, as in `def schedule(done)`."
    )
    return partial(target, **arguments_for(target, values, _SCHEDULE, supplied=list(parameters)[:1]))


def _with_objects(value: Any, optimizer: Any) -> Any:
    """Build the `_target_`s among a scheduler's arguments, such as SequentialLR's schedulers or LambdaLR's function."""
    if isinstance(value, list):
        return [_with_objects(inner, optimizer) for inner in value]
    if not isinstance(value, Mapping):
        return value
    arguments = {key: _with_objects(inner, optimizer) for key, inner in value.items()}
    if "_target_" not in arguments:
        return arguments
    target, is_partial = locate(arguments.pop("_target_"), _SCHEDULE), arguments.pop("_partial_", False)
    if "optimizer" in inspect.signature(target).parameters:
        return target(optimizer=optimizer, **arguments)
    return partial(target, **arguments) if is_partial else target(**arguments)


def build_loggers(values: Any) -> Loggers:
    """Build the section's one logger, or the several that it names, as logger=[wandb,csv] does."""
    values = section(values, "logger")
    if "_target_" in values:
        return Loggers([_build_logger(values, "logger")])
    for_all = {"upload_text": values.pop("upload_text")} if "upload_text" in values else {}
    named = {f"logger.{name}": inner for name, inner in values.items() if inner is not None}
    for key, inner in named.items():
        require(
            isinstance(inner, dict),
            f"{key} cannot apply: with several loggers, each has its own keys, as in logger.wandb.project.",
        )
    return Loggers([_build_logger(section(inner, key) | for_all, key) for key, inner in named.items()])


def _build_logger(values: dict[str, Any], key: str) -> Logger:
    refuse_other_lightning(values.get("_target_"), key)
    target = locate(values.pop("_target_", None), f"{key}._target_")
    refuse_other_lightning(target, key)
    if inspect.isclass(target) and issubclass(target, Logger):
        return target(**arguments_for(target, values, key))
    require(
        not inspect.isclass(target) or hasattr(target, "log_metrics"),
        f"{key}._target_ must name a Lightning logger, such as pytorch_lightning.loggers.CSVLogger.",
    )
    allowed = arguments_for(Logger, {"upload_text": values.pop("upload_text", False)}, key)
    in_run_folder = "save_dir" in inspect.signature(target).parameters and values.get("save_dir") is None
    if in_run_folder:
        values.pop("save_dir", None)
    arguments = arguments_for(target, values, key, supplied=["save_dir"] if in_run_folder else [])
    return AnyLightningLogger(key=key, target=target, arguments=arguments, in_run_folder=in_run_folder, **allowed)
