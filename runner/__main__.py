"""Picks the command, and turns errors into messages and exit codes. Imports nothing heavy."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from runner.console import notice, unless_closed
from runner.errors import Interrupted, RunError, UsageError, nearest
from runner.training.process import ask_for_huge_pages

COMMANDS = ("inspect", "audit", "resume", "fork", "predict", "evaluate", "export", "compare", "workspace", "cache")
# The word after one of these flags is its value, even if a command has that name.
_TAKE_A_NAME = ("--config-name", "-cn", "--config-path", "-cp", "--config-dir", "-cd", "--package", "-p")


def main(arguments: Sequence[str]) -> int:
    arguments = list(arguments)
    try:
        words = [
            place
            for place, word in enumerate(arguments)
            if not word.startswith(("-", "~"))
            and "=" not in word
            and not (place and arguments[place - 1] in _TAKE_A_NAME)
        ]
        first = arguments[words[0]] if words else None
        if first in COMMANDS:
            del arguments[words[0]]
        elif first is not None and words[0] == 0 and "." not in first:
            raise UsageError(f"'{first}' is neither a command nor a KEY=VALUE override. {nearest(first, COMMANDS)}")
        return int(
            importlib.import_module(f"runner.commands.{first if first in COMMANDS else 'train'}").main(arguments)
        )
    except (UsageError, RunError) as error:
        notice(f"Error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except Interrupted as interruption:
        return 128 + interruption.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _stop(number: int, frame: Any) -> None:
    raise Interrupted(number)


if __name__ == "__main__":
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or reading a local file would call the hub
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    ask_for_huge_pages()
    signal.signal(signal.SIGTERM, _stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _stop)
    code = main(sys.argv[1:])
    if code:  # a failed flush at exit would replace this code
        with unless_closed(sys.stdout):
            sys.stdout.flush()
    sys.exit(code)
