"""What a logger gets without `logger.upload_text`: nothing that may hold a text of the data, or one made from it.

Each list names what may pass, so that a new table or result stays at home until it is added here. The names of classes
and columns pass, since the scores are called after them.
"""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from runner.runs.folder import MODEL_WEIGHTS

TABLES = ("classes", "confusions", "comparison", "verdicts", "importance")
MODEL_FILES = (MODEL_WEIGHTS,)  # the others hold a vocabulary, categories and absolute paths
# The results that say which run it is and how it was made, by their key or its first part.
METADATA = (
    *("format", "run_id", "name", "variant", "group", "seed", "command", "overrides", "cwd", "commit", "parent"),
    *("version", "code", "task", "monitor", "direction", "data", "model", "optim", "weights", "signature"),
    *("device", "precision", "ranks", "threads", "resume", "fast_dev_run"),
)
_WORDS = (*METADATA, "status", "baseline", "metric", "verdict", "best")


def without_text(values: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the numbers of a point or of the results, and the words that are runner's own or come from the config."""
    kept = {
        key: value
        for key, value in values.items()
        if isinstance(value, Real | None) or key.partition("/")[0] in _WORDS or key.endswith("/digest")
    }
    if error := values.get("error"):  # it may quote a row
        kind = re.match(r"[A-Za-z]+(Error|Exception)(?=: )", error)
        kept["error"] = f"{kind.group() if kind else 'Error'}: see results.json in the run's folder"
    return kept
