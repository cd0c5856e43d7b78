from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
from support import train

from runner.runs.folder import RunFolder


class Trained(NamedTuple):
    run: RunFolder
    killed: Path  # the folder as a kill in the second epoch would have left it
    file: str  # of the rows


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A function that trains a case of `contract_cases`, once for all contracts. Leave its `run` as it is."""

    @cache
    def once(case):
        folder = tmp_path_factory.mktemp("case")
        overrides = case.overrides(folder)
        copy = f"callbacks.copy={{_target_: own_copies.CopyOnce, source: '{folder}/run', copy: '{folder}/killed'}}"
        run = train(folder / "run", *overrides, copy, "checkpoint.every_n_steps=1")
        return Trained(run, folder / "killed", overrides[0].partition("=")[2])

    return once
