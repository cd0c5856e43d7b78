"""Hydra's multirun, with its launchers and sweepers, on our loader."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.arguments import build
from runner.config.compose import Composed, resolve
from runner.config.hydra_private import BasicSweeper, Callbacks
from runner.config.loader import Loader, short_message
from runner.config.overrides import override_key, quote_overrides
from runner.config.search_path import DEFAULT_ROOT, Root
from runner.config.search_space import Halving, SearchPlan, plan_search
from runner.config.secrets import refuse_secrets
from runner.errors import UsageError, require
from runner.runs.folder import RunFolder

MOST_JOBS = 10_000
Job = Callable[[Composed, int], float | None]  # takes a config and its number, and returns the score for a sweeper
Launcher = Callable[[Job, list[list[str]]], None]


@dataclass
class Sweep:
    """What a sweep will run, as far as that can be told before it starts."""

    overrides: list[str]
    folder: Path
    jobs: list[list[str]]  # each job's overrides; none where a search or a sweeper plugin chooses as it goes
    examples: list[list[str]]  # then these stand for them: every choice, and both ends of every range
    swept: list[str]  # the keys that vary
    launcher: dict[str, Any]
    direction: str | None  # of a sweeper that has one
    loader: Loader
    search: SearchPlan | None = None

    @property
    def submits(self) -> bool:
        """Through submitit, and so perhaps to other machines."""
        return "submitit_folder" in self.launcher

    def sets(self, key: str) -> bool:
        return any(override_key(line) == key for line in self.overrides)


def asks_for_sweep(arguments: Sequence[str], root: Root) -> bool:
    """Tell whether a file or an override sets hydra.mode to MULTIRUN. A config that cannot be composed does not."""
    try:
        overrides = quote_overrides(arguments, sweep=True)
        config = Loader(root=root).load_configuration(root.name, overrides, RunMode.MULTIRUN)
    except UsageError:
        return False
    return bool(config.hydra.mode == RunMode.MULTIRUN)


def plan_sweep(overrides: Sequence[str], root: Root = DEFAULT_ROOT) -> Sweep:
    """List a sweep's jobs. If its folder holds a sweep already, the defaults are those that it began with."""
    loader = Loader(root=root)
    config = loader.load_configuration(root.name, list(overrides), RunMode.MULTIRUN)
    folder = Path(config.hydra.sweep.dir).expanduser().absolute()
    if snapshot := RunFolder(folder).snapshot():
        loader = Loader(snapshot, root)
        config = loader.load_configuration(root.name, list(overrides), RunMode.MULTIRUN)
    refuse_secrets(OmegaConf.to_container(config))  # this one is saved too, as multirun.yaml
    hydra = config.hydra
    params = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
    typed: Any = OmegaConf.to_container(hydra.overrides.task)  # each job resolves their interpolations for itself
    try:
        parsed = OverridesParser.create(config_loader=loader).parse_overrides([*params, *typed])
        final = {override_key(str(override.input_line)): override for override in parsed}
        of_search = {key: final.pop(key) for key in list(final) if key.partition(".")[0] == "search"}
        search = _plan_search(config, final, of_search)
        is_grid = not search and hydra.sweeper._target_.endswith(BasicSweeper.__name__)
        for interval in filter(Override.is_interval_sweep, final.values()):
            require(not is_grid, f"{interval.input_line} has no end of values to sweep over. Add search=halving.")
        discrete = filter(Override.is_discrete_sweep, final.values())
        counts = {str(override.input_line): _count_values(override) for override in discrete}
        require(
            not is_grid or (math.prod(counts.values()) <= MOST_JOBS and math.inf not in counts.values()),
            f"{' '.join(counts)} gives more jobs than the limit of {MOST_JOBS:,}. Sweep over fewer values, or search "
            "among them with search=halving.",
        )
        require(not is_grid or all(counts.values()), f"{' '.join(counts)} gives no job. Check the ends of each range.")
        jobs = BasicSweeper.split_arguments(list(final.values()), None)[0] if is_grid else []
        examples = [] if is_grid else _examples(list(final.values()))
        launcher: Any = OmegaConf.to_container(hydra.launcher, resolve=True)
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(f"The sweep cannot be read: {short_message(error)}") from None
    placed = [line for line in overrides if not line.startswith("hydra.sweep.dir=")]
    placed += quote_overrides([f"hydra.sweep.dir={folder}"], sweep=False)
    sampler = hydra.sweeper.get("sampler") or {}
    if "seed" in sampler and sampler["seed"] is None:  # so that a resumed search proposes the same points again
        placed.append("hydra.sweeper.sampler.seed=0")
    direction = hydra.sweeper.get("direction")
    return Sweep(
        overrides=placed,
        folder=folder,
        jobs=jobs,
        examples=examples,
        swept=[key for key, override in final.items() if override.is_sweep_override()],
        launcher=launcher,
        direction=None if direction is None else str(getattr(direction, "name", direction)),
        loader=loader,
        search=search,
    )


def _plan_search(config: DictConfig, others: dict[str, Override], own: dict[str, Override]) -> SearchPlan | None:
    """`own` are the overrides of the search's settings, and `others` those for its trials."""
    for override in own.values():
        require(not override.is_sweep_override(), f"{override.input_line}: a search's own keys take one value.")
    if not config.get("search"):
        return None
    hydra = config.hydra
    require(hydra.runtime.choices.get("search"), "The keys under `search` apply only to a search. Add search=halving.")
    require(hydra.sweeper._target_.endswith(BasicSweeper.__name__), "Give either search=halving or a hydra/sweeper.")
    subdir: Any = OmegaConf.to_container(hydra.sweep)
    require(subdir["subdir"] == "${hydra.job.num}", "hydra.sweep.subdir cannot apply: a search names its own folders.")
    return plan_search(build(Halving, OmegaConf.to_container(config.search, resolve=True), "search"), others)


def _count_values(override: Override) -> float:
    """Count a sweep's values without listing those of a range."""
    if not override.is_range_sweep():
        return len(list(override.sweep_string_iterator()))
    sweep: Any = override.value()
    steps = (sweep.stop - sweep.start) / sweep.step if sweep.step else math.inf
    return max(0, math.ceil(steps)) if math.isfinite(steps) else math.inf


def _examples(overrides: list[Override]) -> list[list[str]]:
    def lines(override: Override) -> list[str]:
        if not override.is_sweep_override():
            return [str(override.input_line)]
        sweep: Any = override.value()
        if override.is_range_sweep() and (count := _count_values(override)) > MOST_JOBS:
            require(math.isfinite(count), f"{override.input_line} has no end. Check its step.")
            ends = sweep.start, sweep.start + (count - 1) * sweep.step
            return [f"{override.get_key_element()}={value}" for value in ends]
        values = [sweep.start, sweep.end] if override.is_interval_sweep() else list(override.sweep_string_iterator())
        values = [values[0], values[-1]] if override.is_range_sweep() else values
        return [f"{override.get_key_element()}={value}" for value in values]

    choices = [lines(override) for override in overrides]
    most = max(map(len, choices), default=1)
    return [[options[number % len(options)] for options in choices] for number in range(most)]


@dataclass
class _HydraTask:
    """A class, so that launchers can pickle it."""

    job: Job
    snapshot: Path | None
    root: Root

    def __call__(self, config: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        return self.job(resolve(config, hydra, Loader(self.snapshot, self.root), "sweep"), int(hydra.job.num))


@contextmanager
def multirun(sweep: Sweep) -> Iterator[Launcher]:
    """Between the start and end hooks of hydra.callbacks, yield a function that runs a list of jobs.

    Listed jobs go straight to Hydra's launcher, so they need not form a grid. Without any, a sweeper plugin chooses.
    The jobs compose from the sweep's snapshot, so one that waits in a queue does not see what becomes of conf/.
    """
    snapshot, root = RunFolder(sweep.folder).snapshot(), sweep.loader.root
    loader = Loader(snapshot, root)

    def launch(job: Job, jobs: list[list[str]]) -> None:
        task = _HydraTask(job, snapshot, root)
        if jobs:
            launcher = Plugins.instance().instantiate_launcher(context, task, config)
            OmegaConf.save(config, sweep.folder / "multirun.yaml")
            size = config.hydra.sweeper.max_batch_size or len(jobs)
            for first in range(0, len(jobs), size):
                for ended in launcher.launch(jobs[first : first + size], initial_job_idx=first):
                    _ = ended.return_value  # raises what the job raised
        else:
            typed: Any = OmegaConf.to_container(config.hydra.overrides.task)
            plugin = Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=task, config=config)
            plugin.sweep(typed)

    logging.getLogger("optuna.storages").setLevel(logging.WARNING)  # its plugin announces the study's random name
    try:
        config = loader.load_configuration(root.name, [*sweep.overrides, "hydra.mode=MULTIRUN"], RunMode.MULTIRUN)
        context = HydraContext(loader, Callbacks(config))
        context.callbacks.on_multirun_start(config=config, config_name=root.name)
        yield launch
        context.callbacks.on_multirun_end(config=config, config_name=root.name)
    except HydraException as error:
        raise UsageError(f"The sweep cannot start: {short_message(error)}") from None
