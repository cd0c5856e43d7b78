"""`python -m runner [OVERRIDES]`: one run, or with -m a sweep."""

import runner
from runner.commands.flags import Flags
from runner.commands.summary import show_run, show_sweep
from runner.config.compose import compose
from runner.config.loader import Loader
from runner.config.overrides import quote_overrides
from runner.config.secrets import refuse_secret_arguments
from runner.errors import require
from runner.launch.provenance import command_line
from runner.launch.run import run
from runner.launch.start import Launch

_HELP = """Train sequence models from YAML, and compare the runs.

Commands (each has its own --help):
  python -m runner [OVERRIDES]          train, then test the best checkpoint
  python -m runner -m [OVERRIDES]       sweep over comma-separated values: padding=fixed,bucketed seed=0,1,2
  python -m runner inspect [OVERRIDES]  show what the model would be fed, without training
  python -m runner resume DIR           go on with a run or a sweep where it stopped
  python -m runner predict DIR [FILE]   use a trained model
  python -m runner compare DIR...       tell whether runs really differ
  python -m runner workspace            build a W&B workspace with the right panels
  python -m runner cache                show or clear the cache

Flags: -m or --multirun; --cfg (print the config, with every key); --version; --help

An override picks an option (padding=fixed) or sets a key (optim.lr=0.01). hydra.run.dir=DIR places the output.

Groups and their options:"""

_UNUSED_OF_HYDRA = tuple(
    f"hydra{mark}{name}"
    for mark in "./"
    for name in (
        "job.chdir",
        "job.env_",
        "job_logging",
        "hydra_logging",
        "verbose",
        "output",
        "mode",
        "callbacks",
        "help",
    )
)


def main(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(_HELP, *(f"  {group:<12}{', '.join(options)}" for group, options in Loader().options().items()), sep="\n")
        return 0
    parser = Flags("", "")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--cfg", action="store_true")
    parser.add_argument("--version", action="store_true")
    flags = parser.read(arguments)
    if flags.version:
        print(f"runner {runner.__version__}")
        return 0
    refuse_secret_arguments(flags.overrides)
    if not flags.cfg:
        _refuse_keys_of_the_other_mode(flags.overrides, flags.multirun)
    if flags.multirun and not flags.cfg:
        from runner.launch.sweep import run_sweep

        outcome = run_sweep(quote_overrides(flags.overrides, sweep=True), show_run, command_line(arguments))
        show_sweep(outcome)
        return 0 if outcome.complete else 1
    composed = compose(quote_overrides(flags.overrides, sweep=False))
    if flags.cfg:
        import yaml

        print(yaml.safe_dump(composed.config, sort_keys=False, allow_unicode=True), end="")
        return 0
    show_run(run(composed, Launch(command_line(arguments))))
    return 0


def _refuse_keys_of_the_other_mode(overrides: list[str], sweep: bool) -> None:
    keys = [line.partition("=")[0].lstrip("+") for line in overrides]
    if not {"hydra.run.dir", "hydra.sweep.dir"} <= set(keys):  # a script may give both, to serve either mode
        require(not sweep or "hydra.run.dir" not in keys, "A sweep is placed with hydra.sweep.dir, not hydra.run.dir.")
        require(sweep or "hydra.sweep.dir" not in keys, "hydra.sweep.dir places a sweep. Add -m, or use hydra.run.dir.")
    for key in keys:
        require(
            not key.startswith(_UNUSED_OF_HYDRA),
            f"{key} cannot apply: a run keeps its working folder and environment, and writes its own files.",
        )
        is_for_sweeps = key == "cluster" or key.replace("/", ".").startswith(("hydra.launcher", "hydra.sweeper"))
        require(sweep or not is_for_sweeps, f"{key} applies only with -m, also for a single job. Add -m.")
