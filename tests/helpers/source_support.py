"""For tests that build a source by hand."""

import os

from runner.data.cache import Cache
from runner.data.context import Context
from runner.tasks.kinds import target_reader


def run_context(cache=None, rows=None):
    """Return what a run tells its source."""
    return Context(cache or Cache(os.environ["RUNNER_CACHE"]), rows, target_reader)
