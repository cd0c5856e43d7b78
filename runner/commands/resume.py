"""`python -m runner resume DIR`: go on with a run or a sweep where it stopped."""

from runner.commands.flags import Flags
from runner.commands.summary import show_run, show_sweep
from runner.config.overrides import quote_overrides
from runner.config.secrets import refuse_secret_arguments
from runner.launch.results import command_line
from runner.launch.resume import resume_run, resume_sweep
from runner.runs.folder import SWEEP_FILE, RunFolder


def main(arguments: list[str]) -> int:
    parser = Flags("resume", "Go on with a run or a sweep where it stopped.")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("overrides", nargs="*", help="other hardware, as trainer.devices=2, or a moved data.path")
    flags = parser.read(arguments)
    refuse_secret_arguments(flags.overrides)
    folder, overrides = RunFolder(flags.folder), quote_overrides(flags.overrides, sweep=False)
    if (folder.path / SWEEP_FILE).is_file():
        outcome = resume_sweep(folder.path, overrides, show_run)
        show_sweep(outcome)
        return 0 if outcome.complete else 1
    show_run(resume_run(folder, overrides, command_line(["resume", *arguments])))
    return 0
