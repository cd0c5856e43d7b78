"""Flags, in any order among the overrides."""

import argparse
from typing import NoReturn

from runner.errors import UsageError, nearest, require


class Flags(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"python -m runner {command}".strip(), description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[:1].upper()}{message[1:]}. See: {self.prog} --help")

    def read(self, arguments: list[str]) -> argparse.Namespace:
        flags, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            flag = unknown[0]
            require(flag.partition("=")[0] != "--seed", "Settings take no dashes. Write seed=N.")
            raise UsageError(f"{self.prog} does not take {flag}. {nearest(flag, self._option_string_actions)}")
        return flags


def count(text: str) -> int:
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 0 or more")
    return int(text)
