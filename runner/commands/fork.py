"""`python -m runner fork DIR`: a new run, or with -m several, that goes on from a run's last checkpoint."""

from runner.commands import train
from runner.commands.flags import Flags
from runner.config.overrides import quote_overrides
from runner.launch.fork import check_parent
from runner.launch.results import command_line
from runner.runs.folder import RunFolder


def main(arguments: list[str]) -> int:
    parser = Flags("fork", "Start a new run from the last checkpoint of a finished or interrupted one.")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("overrides", nargs="*", help="training settings, as in trainer.max_epochs=20 hydra.run.dir=NEW")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    flags = parser.read(arguments)
    check_parent(parent := RunFolder(flags.folder))
    start = ["--config-name", str(parent.config_file), *quote_overrides([f"fork_from={parent.path}"], sweep=False)]
    return train.main([*["-m"] * flags.multirun, *start, *flags.overrides], command_line(["fork", *arguments]))
