"""`python -m runner` in new processes, forked from one that has done the imports, which take 6 s each."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

from support import Outcome


def _be_the_command(arguments, environment, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(log + suffix, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv[1:] = arguments
    runpy.run_module("runner", run_name="__main__")


def forked_together(commands):
    """The Outcome of each (arguments, environment). A library that reads a variable on import does not see these."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["runner.training.job", "runner.commands.train", "torch._dynamo", "support"])
    with tempfile.TemporaryDirectory() as logs:
        processes = []
        for number, (arguments, env) in enumerate(commands):
            environment = {key: str(value) for key, value in {**os.environ, **env}.items()}
            own = (list(map(str, arguments)), environment, f"{logs}/{number}")
            processes.append(context.Process(target=_be_the_command, args=own))
            processes[-1].start()
        try:
            for process in processes:
                process.join(240)
                assert process.exitcode is not None, "a process hangs"
        finally:
            for process in processes:
                process.kill()
        return [
            Outcome(process.exitcode, *(Path(f"{logs}/{number}{suffix}").read_text() for suffix in (".out", ".err")))
            for number, process in enumerate(processes)
        ]


def forked(*arguments, env=None):
    return forked_together([(arguments, env or {})])[0]
