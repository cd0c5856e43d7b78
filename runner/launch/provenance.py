"""The keys of results.json that say what a run is called, and how it was made."""

import contextlib
import importlib.metadata
import platform
import secrets
import shlex
import subprocess
from pathlib import Path
from typing import Any

import runner
from runner.config.compose import Composed
from runner.launch.open_data import sample_name
from runner.launch.start import Launch
from runner.runs.same_run import REPEAT_KEYS, affects_results

_LIBRARIES = ("torch", "pytorch-lightning", "hydra-core", "pyarrow", "tokenizers", "transformers", "wandb")


def command_line(arguments: list[str]) -> str:
    return shlex.join(["python", "-m", "runner", *arguments])


def identity(composed: Composed, launch: Launch, origin: str) -> dict[str, Any]:
    """A run is named by what varies in its sweep, or else by its overrides."""
    settings = {line.partition("=")[0].lstrip("+"): line.lstrip("+") for line in composed.overrides}
    keys = launch.swept or [key for key in settings if affects_results(key)]
    own_name, suffix = composed.config.get("name"), f" ({sample_name(composed.config)})" if origin == "sample" else ""

    def named(chosen: list[str]) -> str:
        parts = [str(own_name)] * bool(own_name) + [
            settings[key] for key in chosen if key in settings and (launch.swept or not own_name)
        ]
        return (" ".join(parts) or f"data={composed.config['choice'].get('data')}")[:200] + suffix

    return {
        "run_id": secrets.token_hex(5),
        "name": named(keys),
        "variant": named([key for key in keys if key not in REPEAT_KEYS]),
        "group": launch.sweep_folder.name if launch.sweep_folder else None,
        "command": launch.command,
        "overrides": composed.overrides,
        "cwd": str(Path.cwd()),
    }


def provenance() -> dict[str, Any]:
    facts: dict[str, Any] = {"version/runner": runner.__version__, "version/python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[f"version/{library}"] = importlib.metadata.version(library)
    facts["commit"] = None
    for place in (Path.cwd(), Path(runner.__file__).parent):  # the user's project, else our own checkout
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return facts | {
                "commit": subprocess.run(
                    command, cwd=place, capture_output=True, text=True, check=True, timeout=10
                ).stdout.strip()
            }
    return facts
