"""`python -m runner [OVERRIDES]`: one run, or with -m a sweep."""

import argparse
import re

from runner.commands.completion import complete
from runner.commands.flags import Flags, add_config_flags
from runner.commands.summary import show_run, show_sweep
from runner.config.compose import Composed, compose
from runner.config.hydra_setup import refuse_keys_of_the_other_mode
from runner.config.loader import Loader
from runner.config.overrides import from_agent, parse, quote_overrides, refuse_lost_repeats
from runner.config.search_path import Root
from runner.config.secrets import refuse_secret_arguments, refuse_secrets
from runner.config.show import config_text, print_info
from runner.console import notice
from runner.errors import UsageError, require
from runner.launch.results import command_line
from runner.launch.run import run
from runner.launch.spec import RunSpec
from runner.launch.start import Launch
from runner.version import __version__

_HELP = """Train sequence models from YAML, and compare the runs.

Commands (each has its own --help):
  python -m runner [OVERRIDES]          train, then test the best checkpoint
  python -m runner -m [OVERRIDES]       sweep over comma-separated values: padding=fixed,bucketed seed=0,1,2
  python -m runner -m search=halving .. search ranges, and stop poor trials early: 'optim.lr=interval(0.001,0.1)'
  python -m runner inspect [OVERRIDES]  show what the model would be fed, without training
  python -m runner audit [OVERRIDES]    list doubtful labels, near duplicates and leaks
  python -m runner resume DIR           go on with a run or a sweep where it stopped
  python -m runner fork DIR [OVERRIDES] start a new run from a run's last checkpoint, as with more epochs
  python -m runner predict DIR [FILE]   use a trained model, or the mean of several
  python -m runner evaluate DIR FILE    score a trained model on a labelled file
  python -m runner export DIR --out TO  write a fine-tuned model as a folder that transformers loads
  python -m runner compare DIR...       tell whether runs really differ
  python -m runner workspace            build a W&B workspace with the right panels
  python -m runner cache                show or clear the cache

Flags:
  -m, --multirun             sweep
  -c, --cfg [job|hydra|all]  check and print the config; with --resolve, and -p or --package KEY for a part
  -i, --info [TOPIC]         Hydra's all, config, defaults, defaults-tree, plugins or searchpath
  -cn, --config-name NAME    start from your own primary config, or repeat a run: RUN/config.yaml
  -cp, --config-path DIR     your folder of configs, in place of ./conf; -cd or --config-dir DIR adds one
  -sc install=bash           tab completion: eval "$(python -m runner -sc install=bash)"; also zsh and fish
  --version, --help

An override picks an option (padding=fixed) or sets a key (optim.lr=0.01). hydra.run.dir=DIR places the output.

Groups and their options:"""

_PARTS = ("job", "hydra", "all")
_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
# What these flags stand for when no value follows. A bare --cfg resolves, so that its output is a run's config.yaml.
_WHEN_BARE = {"--cfg": ["job", "--resolve"], "-c": ["job", "--resolve"], "--info": ["all"], "-i": ["all"]}
_AGENT_ARGUMENT = re.compile(r"--(?!(cfg|info|package|multirun|resolve|version)=)\+{0,2}\w+([./@][\w-]+)*=")


def main(arguments: list[str], command: str | None = None) -> int:
    """`command` is what the user typed, if another command has made these arguments of it."""
    command = command or command_line(arguments)
    if {"-h", "--help"} & set(arguments):
        print(_HELP, *(f"  {group:<12}{', '.join(options)}" for group, options in Loader().options().items()), sep="\n")
        return 0
    flags = _read_flags(arguments)
    if flags.version:
        print(f"runner {__version__}")
        return 0
    if flags.shell_completion:
        complete(flags.overrides)
        return 0
    refuse_secret_arguments(flags.overrides)
    refuse_lost_repeats(flags.overrides)
    root = Root.of(flags.config_name, flags.config_path, flags.config_dir)
    if flags.multirun and (flags.cfg or flags.info):
        _require_single_values(flags.overrides)
    if flags.info:
        print_info(flags.info, quote_overrides(flags.overrides, sweep=False), root)
        return 0
    if flags.cfg:
        shown = compose(quote_overrides(flags.overrides, sweep=False), root=root)
        refuse_secrets(shown.config)
        RunSpec.build(shown)
        print(config_text(shown, flags.cfg, flags.package, flags.resolve), end="")
        return 0
    composed = None if flags.multirun else _single_run(flags.overrides, root)
    refuse_keys_of_the_other_mode(flags.overrides, sweep=composed is None)
    if composed is None:
        from runner.launch.sweep import run_sweep

        outcome = run_sweep(quote_overrides(flags.overrides, sweep=True), show_run, command, root)
        show_sweep(outcome)
        return 0 if outcome.complete else 1
    unused = sorted(key for key in composed.from_own_files if key.startswith(("hydra.sweeper", "hydra.launcher")))
    if unused := unused + ["search"] * bool(composed.source and composed.source.get("search")):
        notice(f"This is a single run, which does not use {', '.join(unused)}. To sweep, add -m.")
    show_run(run(composed, Launch(command)))
    return 0


def _read_flags(arguments: list[str]) -> argparse.Namespace:
    parser = Flags("", "")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--cfg", "-c", choices=_PARTS)
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--info", "-i", choices=_TOPICS)
    parser.add_argument("--shell-completion", "-sc", action="store_true")
    parser.add_argument("--version", action="store_true")
    add_config_flags(parser)
    words = []
    for word, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        words.append(from_agent(word) if _AGENT_ARGUMENT.match(word) else word)
        if word in _WHEN_BARE and (following.startswith(("-", "~")) or "=" in following):
            words += _WHEN_BARE[word]
    flags = parser.read(words)
    require(flags.cfg or not (flags.resolve or flags.package), "--resolve and --package apply only with --cfg.")
    require(not (flags.cfg and flags.info), "Give either --cfg or --info.")
    return flags


def _require_single_values(overrides: list[str]) -> None:
    parsed = map(parse, quote_overrides(overrides, sweep=True))
    swept = ", ".join(override.key_or_group for override in parsed if override.is_sweep_override())
    require(not swept, f"--cfg and --info show one run, and not a sweep. Give one value for {swept}.")


def _single_run(overrides: list[str], root: Root) -> Composed | None:
    """Compose the run, or return None if hydra.mode asks for a sweep."""
    try:
        composed = compose(quote_overrides(overrides, sweep=False), root=root)
    except UsageError:  # perhaps only because an override names several values
        from runner.config.multirun import asks_for_sweep

        if asks_for_sweep(overrides, root):
            return None
        raise
    return None if composed.asks_for_sweep else composed
