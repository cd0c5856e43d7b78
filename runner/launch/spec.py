"""A run's config together with the objects that were built from it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.config.build import build_source
from runner.config.compose import Composed
from runner.config.experiment import build_experiment
from runner.inference.init_from import EarlierModel
from runner.launch.fork import check_fork
from runner.runs.folder import RunFolder
from runner.training.experiment import Experiment
from runner.training.ranks.group import Topology, settle_ranks


@dataclass(frozen=True)
class RunSpec:
    """A process builds one for each run, which checks every key.

    Two settings depend on where the run starts: the number of ranks, and where named data is found. Settling one gives
    a new RunSpec that shares all the other objects, so the config that is saved always describes the objects in use.
    """

    composed: Composed
    experiment: Experiment

    @classmethod
    def build(cls, composed: Composed) -> "RunSpec":
        if parent := RunFolder(composed.folder).parent_to_fork(composed.config):
            check_fork(composed.config, parent)
        experiment = build_experiment(_as_begun(composed), composed.given)
        if composed.config.get("init_from"):
            earlier = EarlierModel(composed.config)
            experiment = replace(
                experiment,
                make_model=earlier.make_model,
                model_needs=earlier.needs(experiment.model_needs),
                earlier_encoding=earlier.encoding,
            )
        return cls(composed, experiment)

    @property
    def config(self) -> dict[str, Any]:
        return self.composed.config

    def with_ranks(self, topology: Topology) -> "RunSpec":
        """Settle trainer.devices and trainer.num_nodes from the processes that were started, or the GPUs in sight."""
        settled: dict[str, Any] = settle_ranks(self.experiment.trainer, self.composed.given, topology)
        trainer = replace(self.experiment.trainer, **settled)
        return RunSpec(self.composed.with_settings("trainer", settled), replace(self.experiment, trainer=trainer))

    def with_origin(self, origin: str | None) -> "RunSpec":
        """Settle data.origin, unless the source has no such key or it is settled already."""
        data = self.config["data"]
        if origin is None or "origin" not in data or data["origin"] is not None:
            return self
        composed = self.composed.with_settings("data", {"origin": origin})
        return RunSpec(composed, replace(self.experiment, source=build_source(_as_begun(composed))))

    def with_folder(self, folder: Path) -> "RunSpec":
        return replace(self, composed=replace(self.composed, folder=folder))


def _as_begun(composed: Composed) -> dict[str, Any]:
    return RunFolder(composed.folder).as_begun(composed.config)
