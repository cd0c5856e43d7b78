"""Hydra's multirun, with its launchers and sweepers, on our loader."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config.compose import Composed, resolve
from runner.config.loader import ROOT_CONFIG, Loader, short
from runner.config.overrides import quote_overrides
from runner.errors import UsageError


@dataclass
class Sweep:
    overrides: list[str]
    folder: Path
    jobs: list[list[str]]  # each job's overrides; none where a sweeper plugin chooses as it goes
    fixed: list[str]  # the overrides that every job has
    swept: list[str]  # the keys that vary
    launcher: dict[str, Any]


def plan_sweep(overrides: Sequence[str]) -> Sweep:
    loader = Loader()
    hydra = loader.load_configuration(ROOT_CONFIG, list(overrides), RunMode.MULTIRUN).hydra
    params = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
    try:
        parsed = OverridesParser.create(config_loader=loader).parse_overrides([*params, *hydra.overrides.task])
        final = {each.key_or_group: each for each in parsed}
        is_grid = hydra.sweeper._target_.endswith(BasicSweeper.__name__)
        jobs = BasicSweeper.split_arguments(list(final.values()), None)[0] if is_grid else []
    except HydraException as error:
        raise UsageError(f"The sweep cannot be read: {short(error)}") from None
    folder = Path(hydra.sweep.dir).expanduser().absolute()
    placed = [line for line in overrides if not line.startswith("hydra.sweep.dir=")]
    return Sweep(
        overrides=placed + quote_overrides([f"hydra.sweep.dir={folder}"], sweep=False),
        folder=folder,
        jobs=jobs,
        fixed=[str(each.input_line) for each in final.values() if not each.is_sweep_override()],
        swept=[key for key, each in final.items() if each.is_sweep_override()],
        launcher=OmegaConf.to_container(hydra.launcher),  # type: ignore[arg-type]
    )


@dataclass
class _HydraTask:
    """A class, so that launchers can pickle it."""

    job: Callable[[Composed, int], float]

    def __call__(self, config: DictConfig) -> float:
        hydra = HydraConfig.get()
        return self.job(resolve(config, hydra, Loader(), "sweep"), int(hydra.job.num))


def launch_sweep(sweep: Sweep, job: Callable[[Composed, int], float]) -> None:
    """`job` gets each config and its number, and gives the score that a sweeper plugin steers by."""
    try:
        Hydra("runner", Loader()).multirun(ROOT_CONFIG, _HydraTask(job), sweep.overrides, with_log_configuration=False)
    except HydraException as error:
        raise UsageError(f"The sweep cannot start: {short(error)}") from None
