"""Going on with a run from its saved config, or with a sweep from its saved overrides."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from runner.config.compose import Composed, with_values
from runner.config.hydra_callbacks import with_stored_callbacks
from runner.config.overrides import override_key, parse, quote_overrides
from runner.config.search_path import Root
from runner.console import notice
from runner.errors import require
from runner.launch.hardware import with_latest_hardware
from runner.launch.results import Run
from runner.launch.run import run
from runner.launch.start import Launch
from runner.launch.sweep import SweepOutcome, run_sweep
from runner.runs.folder import SWEEP_FILE, RunFolder, flatten, read_versioned


def resume_run(folder: RunFolder, overrides: Sequence[str], command: str) -> Run:
    """Go on with a run. `overrides` may change the hardware, and what cannot change the result, such as data.path."""
    require(folder.exists(), f"{folder.path} holds no run or sweep to resume. Give the folder that the run printed.")
    results = folder.results()
    if results.get("status") == "finished" and not overrides:
        notice("This run is finished, and is left as it is.")
        return Run(folder.path, results)
    saved = with_latest_hardware(folder.config(), results)
    config = with_values(saved, overrides)
    if (name := saved["model"].get("name")) and config["tokenizer"].get("name") == name:  # it moves with its model
        config["tokenizer"]["name"] = config["model"]["name"]
    composed = Composed(config, [], folder.path)
    sweep_folder = folder.path.parent if (folder.path.parent / SWEEP_FILE).is_file() else None
    with _as_launched_in(results.get("cwd", ".")):
        return run(with_stored_callbacks(composed), Launch(command, sweep_folder))


def resume_sweep(folder: Path, overrides: Sequence[str], on_finished: Callable[[Run], None]) -> SweepOutcome:
    """Launch the sweep again, with `overrides` in place of the stored ones for the same keys."""
    stored = read_versioned(folder / SWEEP_FILE)
    overrides = [*map(_from_here, overrides), *quote_overrides([f"hydra.sweep.dir={folder}"], sweep=False)]
    replaced = {override_key(line) for line in overrides}
    kept = [line for line in stored["overrides"] if override_key(line) not in replaced]
    with _as_launched_in(stored["cwd"]):
        return run_sweep(kept + overrides, on_finished, root=Root(**stored.get("root", {})))


def _from_here(override: str) -> str:
    """Make a path absolute, since the user means it from this folder and the sweep goes on in its own."""
    if override.startswith("~") or "${" in override or not isinstance(typed := parse(override).value(), str):
        return override
    key = override.partition("=")[0]
    settled = flatten(with_values({}, [override]))[key.lstrip("+")]
    return override if settled == typed else quote_overrides([f"{key}={settled}"], sweep=False)[0]


@contextlib.contextmanager
def _as_launched_in(folder: str) -> Iterator[None]:
    """Work in the folder where the run was started, if it still exists, to find the user's modules and conf/."""
    folder = folder if Path(folder).is_dir() else "."
    entry = str(Path(folder).absolute())
    sys.path.insert(0, entry)
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        sys.path.remove(entry)
