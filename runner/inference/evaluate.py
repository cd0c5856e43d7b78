"""A saved model's scores on a labelled file, worked out as its run scored the test rows."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.arguments import build
from runner.config.build import build_source
from runner.config.compose import with_values
from runner.config.trust import refuse_foreign_code
from runner.console import notice
from runner.data.new_rows import LabelledRows
from runner.inference.load import SavedModel, load_predictor
from runner.tasks.kinds import check_section


def evaluate(
    saved: SavedModel, path: str, overrides: Sequence[str], trust_code: bool, device: str | None
) -> dict[str, Any]:
    """Return the scores under the keys of results.json. `overrides` may set `data.*` and `generate.*` keys."""
    given = with_values({}, overrides)
    reading = build(LabelledRows, given.get("data", {}), "data")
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
        source, data = build_source(saved.config | {"cache_dir": scratch}), saved.config["data"]
        return predictor.test(reading.read_labelled(source, path, predictor.task.encoding, data, Path(scratch)))
