"""`python -m runner [OVERRIDES]`: one run, or with -m a sweep."""

import runner
from runner.commands.flags import Flags
from runner.commands.job import Launch, run_job, show_summary
from runner.config.compose import compose
from runner.config.loader import Loader
from runner.config.overrides import quote_overrides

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
    if flags.multirun and not flags.cfg:
        from runner.commands.sweep import run_sweep

        return run_sweep(quote_overrides(flags.overrides, sweep=True))
    composed = compose(quote_overrides(flags.overrides, sweep=False))
    if flags.cfg:
        import yaml

        print(yaml.safe_dump(composed.config, sort_keys=False, allow_unicode=True), end="")
        return 0
    show_summary(run_job(composed, Launch(arguments)), composed.folder)
    return 0
