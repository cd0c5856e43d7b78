"""`python -m runner` in new processes, forked from one that has done the imports, which take 6 s each.

A library that reads a variable on import does not see a forked process's environment. `support.launch` is for that.
"""

import atexit
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

from support import PATHS, Outcome


@functools.cache
def fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fork_imports"])
    with mock.patch.dict(os.environ, PYTHONPATH=PATHS):
        multiprocessing.forkserver.ensure_running()
    return context


def _be_the_command(module, arguments, environment, logs):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(os.path.join(logs, name), os.O_WRONLY | os.O_CREAT), descriptor)
    assert "fork_imports" in sys.modules, "The fork server passed over an ImportError in fork_imports.py."
    sys.argv[1:] = arguments
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    finally:  # what an interpreter does as it ends, and multiprocessing leaves out
        threading._shutdown()
        atexit._run_exitfuncs()


class Forked:
    """`python -m MODULE` as a session of its own, with the methods of Popen that the tests use."""

    def __init__(self, *arguments, env=None, module="runner"):
        environment = {key: str(value) for key, value in {**os.environ, "PYTHONPATH": PATHS, **(env or {})}.items()}
        self._logs = tempfile.TemporaryDirectory()
        own = (module, list(map(str, arguments)), environment, self._logs.name)
        self._process = fork_server().Process(target=_be_the_command, args=own)
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def outcome(self):
        """Wait for the end."""
        try:
            self._process.join(240)
            assert self.poll() is not None, "a process hangs"
        finally:
            self.kill()
        with self._logs as logs:
            return Outcome(self.poll(), Path(logs, "out").read_text(), Path(logs, "err").read_text())


def forked_together(commands):
    """The Outcome of each (arguments, environment)."""
    processes = [Forked(*arguments, env=env) for arguments, env in commands]
    try:
        return [process.outcome() for process in processes]
    finally:
        for process in processes:
            process.kill()


def forked(*arguments, **options):
    return Forked(*arguments, **options).outcome()
