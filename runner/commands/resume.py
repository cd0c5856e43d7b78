"""`python -m runner resume DIR`: go on with a run from its saved config, or with a sweep from its saved command."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from runner.commands.flags import Flags
from runner.commands.summary import show_summary
from runner.config.compose import Composed, with_values
from runner.config.overrides import quote_overrides
from runner.config.secrets import refuse_secret_arguments
from runner.console import notice
from runner.errors import require
from runner.launch.run import run_job
from runner.launch.start import Launch
from runner.runs.folder import SWEEP_FILE, RunFolder, read_versioned


def main(arguments: list[str]) -> int:
    parser = Flags("resume", "Go on with a run or a sweep where it stopped.")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("overrides", nargs="*", help="only settings that cannot change the result, such as data.path")
    flags = parser.read(arguments)
    refuse_secret_arguments(flags.overrides)
    folder, overrides = RunFolder(flags.folder), quote_overrides(flags.overrides, sweep=False)
    if (folder.path / SWEEP_FILE).is_file():
        from runner.launch.sweep import run_sweep

        stored = read_versioned(folder.path / SWEEP_FILE)
        overrides += quote_overrides([f"hydra.sweep.dir={folder.path}"], sweep=False)
        replaced = {line.partition("=")[0] for line in overrides}
        with _as_launched_in(stored["cwd"]):
            return run_sweep(
                [line for line in stored["overrides"] if line.partition("=")[0] not in replaced] + overrides
            )
    require(folder.exists(), f"{folder.path} holds no run or sweep to resume. Give the folder that the run printed.")
    results = folder.results()
    if results.get("status") == "finished" and not overrides:
        notice("This run is finished, and is left as it is.")
    else:
        composed = Composed(with_values(folder.config(), overrides), [], folder.path)
        sweep = folder.path.parent if (folder.path.parent / SWEEP_FILE).is_file() else None
        with _as_launched_in(results.get("cwd", ".")):
            results = run_job(composed, Launch(["resume", *arguments], sweep))
    show_summary(results, folder.path)
    return 0


@contextlib.contextmanager
def _as_launched_in(folder: str) -> Iterator[None]:
    """The user's own modules and conf/ are where the run was started, if that is still there."""
    folder = folder if Path(folder).is_dir() else "."
    sys.path.insert(0, entry := str(Path(folder).absolute()))
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        sys.path.remove(entry)
