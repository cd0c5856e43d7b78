"""A saved model's scores on a labelled file, worked out as its run scored the test rows."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.compose import with_values
from runner.config.trust import refuse_foreign_code
from runner.console import notice
from runner.inference.labelled_file import LabelledFile
from runner.inference.load import SavedModel, load_predictor
from runner.tasks.kinds import check_section


def evaluate(
    saved: SavedModel, path: str, overrides: Sequence[str], trust_code: bool, device: str | None
) -> dict[str, Any]:
    """Return the scores under the keys of results.json. `overrides` may set `data.*` and `generate.*` keys."""
    given = with_values({}, overrides)
    file = LabelledFile(saved, path, given.get("data", {}))
    generate = {**(saved.config.get("generate") or {}), **given.get("generate", {})}
    if not trust_code:
        refuse_foreign_code(saved.config, ("data",))
        if generate.get("metrics"):
            notice("generate.metrics names code from outside runner, so those scores are left out. Add --trust-code.")
    with (
        load_predictor(replace(saved, config=saved.config | {"generate": generate}), trust_code, device) as predictor,
        tempfile.TemporaryDirectory(prefix="runner-") as scratch,
    ):
        for key in given.get("generate", {}):
            check_section(f"generate.{key}", type(predictor.task.target))
        return predictor.test(file.read(predictor.task.encoding, Path(scratch)))
