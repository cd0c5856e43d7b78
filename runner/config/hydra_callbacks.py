"""`hydra.callbacks` around a single run. In a sweep, Hydra's own multirun calls them."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from hydra.core.utils import run_job
from hydra.errors import HydraException
from hydra.types import HydraContext

from runner.config.compose import LAUNCH_CALLBACKS, Composed, compose
from runner.config.hydra_private import Callbacks
from runner.config.loader import Loader, short_message
from runner.config.overrides import quote_overrides
from runner.config.search_path import Root
from runner.errors import UsageError
from runner.runs.folder import RunFolder

Result = TypeVar("Result")


def with_callbacks(composed: Composed, task: Callable[[], Result]) -> Result:
    """Call `task` between the start and end hooks of the config's hydra.callbacks.

    Hydra makes the run's folder first, so the caller checks the config before this, or a typo would leave one.
    """
    config = composed.source
    if config is None or not config.hydra.callbacks:
        return task()
    try:
        callbacks = Callbacks(config)
    except HydraException as error:
        raise UsageError(f"hydra.callbacks cannot be built: {short_message(error)}") from None
    name = config.hydra.job.config_name
    callbacks.on_run_start(config=config, config_name=name)
    context = HydraContext(Loader(), callbacks)
    returned = run_job(lambda _: task(), config, "hydra.runtime.output_dir", None, context, configure_logging=False)
    callbacks.on_run_end(config=config, config_name=name, job_return=returned)
    result: Result = returned.return_value  # raises what the task raised
    return result


def with_stored_callbacks(composed: Composed) -> Composed:
    """Give a run that is resumed from its config.yaml the hydra.callbacks that it was launched with."""
    snapshot = RunFolder(composed.folder).snapshot()
    if snapshot is None or snapshot.parent != composed.folder:
        return composed
    loader = Loader(snapshot, Root("config", str(composed.folder)))
    if f"hydra/callbacks/{LAUNCH_CALLBACKS}.yaml" not in loader.stored:
        return composed
    overrides = [f"hydra/callbacks={LAUNCH_CALLBACKS}", f"hydra.run.dir={composed.folder}"]
    return replace(composed, source=compose(quote_overrides(overrides, sweep=False), loader).source)
