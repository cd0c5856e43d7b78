"""A saved model's scores on a labelled file, worked out as its run scored the test rows."""

import re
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
from runner.data.seen import Record
from runner.inference.lineage import record_of
from runner.inference.load import SavedModel, load_predictor
from runner.tasks.kinds import check_section


def evaluate(
    saved: SavedModel, path: str, overrides: Sequence[str], trust_code: bool, device: str | None
) -> dict[str, Any]:
    """Return the scores under the keys of results.json, and those of rows that the model trained on under `seen/`.

    `overrides` may set `data.*`, `padding.*` and `generate.*` keys.
    """
    given = with_values({}, overrides)
    saved = saved.with_padding(given.get("padding", {}))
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
        rows, hashes = reading.read_labelled(source, path, predictor.task.encoding, data, Path(scratch))
        record = record_of(saved.folder, scratch, path, trust_code) or Record()
        seen = record.trained_on(hashes, source.context.cache.scratch)
        if not seen.any():
            return predictor.test(rows)
        notice(f"The model was trained on {seen.sum():,} of these {len(rows):,} rows. Their scores are under seen/.")
        of_seen = {
            re.sub(r"^(data/)?test(?=[/_])", r"\1seen", key): value
            for key, value in predictor.test(rows.filter(seen)).items()
        }
        return ({"data/test_rows": 0} if seen.all() else predictor.test(rows.filter(~seen))) | of_seen
