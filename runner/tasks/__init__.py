"""What is learned. Each task has a folder with its target field, which needs no torch, and its Task.

To add one, write that folder and list it in kinds.py. Users import its class from here, to subclass it.
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """Import a built-in task on first use, since that brings torch."""
    if name[:1].isupper():
        for kind in importlib.import_module("runner.tasks.kinds").KINDS.values():
            module, _, own_name = kind.task.rpartition(".")
            if own_name == name:
                return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'runner.tasks' has no attribute '{name}'")
