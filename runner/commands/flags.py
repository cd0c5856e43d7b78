"""Flags, in any order among the overrides."""

import argparse
from typing import Any, NoReturn

from runner.config.compose import Composed, compose
from runner.config.overrides import quote_overrides, refuse_lost_repeats
from runner.config.search_path import Root
from runner.config.secrets import refuse_secret_arguments
from runner.errors import UsageError, nearest, require


class _Once(argparse.Action):
    """Stores a flag's value, and refuses a second one, which argparse would silently put in place of the first."""

    earlier: Any = None

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if option_string and self.earlier not in (None, values):
            parser.error(f"{option_string} is given twice, as {self.earlier} and {values}. Give it once")
        self.earlier = values
        setattr(namespace, self.dest, values)


class Flags(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"python -m runner {command}".strip(), description=description, allow_abbrev=False)
        self.register("action", None, _Once)
        self.register("action", "store", _Once)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[:1].upper()}{message[1:]}. See: {self.prog} --help")

    def read(self, arguments: list[str]) -> argparse.Namespace:
        flags, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            flag = unknown[0]
            require(flag.partition("=")[0] != "--seed", "Settings take no dashes. Write seed=N.")
            raise UsageError(f"{self.prog} does not take {flag}. {nearest(flag, self._option_string_actions)}")
        return flags


def add_config_flags(parser: Flags) -> None:
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="the primary config, in place of ours")
    parser.add_argument("--config-path", "-cp", metavar="DIR", help="your folder of configs, in place of ./conf")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", action="append", default=[], help="one more such folder")


def composed_from(flags: argparse.Namespace) -> Composed:
    """Compose one run from `overrides` and the flags of `add_config_flags`."""
    refuse_secret_arguments(flags.overrides)
    refuse_lost_repeats(flags.overrides)
    root = Root.of(flags.config_name, flags.config_path, flags.config_dir)
    return compose(quote_overrides(flags.overrides, sweep=False), root=root)


def add_model_flags(parser: Flags) -> None:
    parser.add_argument("--device", metavar="NAME", help="cpu, cuda, cuda:1 or mps (default: cuda if there is one)")
    parser.add_argument("--trust-code", action="store_true", help="allow a model that needs code from outside runner")


def count(text: str) -> int:
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 0 or more")
    return int(text)
