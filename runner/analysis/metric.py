"""The key of results.json that a comparison ranks by, and which way is better."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.analysis.records import Run
from runner.errors import UsageError, nearest
from runner.runs.directions import PREFIX, USUAL_DIRECTIONS

# The results that are no task's metrics, by their whole key or their section.
_OTHER_DIRECTIONS = {
    **dict.fromkeys(("samples/validity", "speed"), "max"),
    **dict.fromkeys(("time", "memory", "padding", "data/dropped_rows"), "min"),
}


@dataclass(frozen=True)
class Metric:
    key: str
    mode: str | None  # "max", "min", or None where nothing says which is better.
    test_key: str | None  # The test score shown beside it.


def choose_metric(runs: Sequence[Run], key: str | None, prefer_test: bool = False) -> Metric:
    monitors = {str(run.results.get("monitor") or "val/loss") for run in runs}
    monitor = monitors.pop() if len(monitors) == 1 else "val/loss"  # Every task has a loss.
    known = sorted({name for run in runs for name in run.results if run.number(name) is not None} - {"format", "seed"})
    if key is None and (prefer_test or monitor not in known):
        key = next((name for name in (_on_test(monitor), "val/loss") if name in known), None)
    key = key or monitor
    if key not in known:
        raise UsageError(f"No finished run has a number for '{key}'. Choose another --metric. {nearest(key, known)}")
    test_key = _on_test(key if key.startswith(("val/", "test/")) else monitor)
    return Metric(key, _mode(key, runs), test_key if test_key in known and test_key != key else None)


def _on_test(key: str) -> str:
    return f"test/{key.partition('/')[2]}"


def _mode(key: str, runs: Sequence[Run]) -> str | None:
    name = _name(key)
    stated = {run.results.get("monitor/mode") for run in runs if _name(str(run.results.get("monitor"))) == name}
    by_tasks = {run.results[PREFIX + name] for run in runs if PREFIX + name in run.results}
    for modes in (stated, by_tasks):
        if modes in ({"max"}, {"min"}):
            return modes.pop()
    if by_tasks:  # the tasks disagree
        return None
    return USUAL_DIRECTIONS.get(name) or _OTHER_DIRECTIONS.get(key) or _OTHER_DIRECTIONS.get(name)


def _name(key: str) -> str:
    """Return the middle name of a score, such as auc in test/auc/threat, and the section of any other key."""
    section, _, rest = key.partition("/")
    return rest.partition("/")[0] if section in ("train", "val", "test") else section
