"""Which validation is the best so far."""

from collections.abc import Mapping
from typing import Any

from runner.console import notice
from runner.errors import UsageError, nearest, require
from runner.runs.directions import USUAL_DIRECTIONS, Direction
from runner.training.settings import Monitor


def settle_monitor(given: Monitor, default: str, known: list[str], directions: Mapping[str, Direction]) -> Monitor:
    """Return the monitor with its metric as a key of results.json, and with its direction."""
    metric = (given.metric or default).removeprefix("val/")
    require(not metric.startswith("test/"), "monitor.metric cannot be a test score: choosing by it would spoil it.")
    if metric not in known:
        raise UsageError(
            f"monitor.metric: there is no val/{metric}. {nearest(f'val/{metric}', [f'val/{k}' for k in known])}"
        )
    if given.mode and given.mode != (_direction(metric, directions) or given.mode):
        notice(f"Warning: monitor.mode={given.mode} keeps the checkpoint with the worst val/{metric}.")
    return Monitor(metric=f"val/{metric}", mode=mode_of(metric, given, directions), patience=given.patience)


def mode_of(metric: str, given: Monitor, directions: Mapping[str, Direction]) -> Direction:
    mode = given.mode or _direction(metric, directions)
    if mode is None:
        raise UsageError(f"Say whether more {metric} is better, with monitor.mode=max or monitor.mode=min.")
    return mode


def _direction(metric: str, stated: Mapping[str, Direction]) -> Direction | None:
    name = metric.partition("/")[0]  # auc/threat goes by auc
    return stated.get(name) or USUAL_DIRECTIONS.get(name)


def improves(scores: Mapping[str, Any], best: Mapping[str, Any], monitor: Monitor) -> bool:
    """Compare with the best. Ties, as when the metric is at its ceiling or undefined, go to the lower loss."""

    def merit(of: Mapping[str, Any]) -> tuple[float, float]:
        value, loss = of.get(str(monitor.metric)), of.get("val/loss")
        signed = -float("inf") if value is None or value != value else value if monitor.mode == "max" else -value
        return signed, -float("inf") if loss is None or loss != loss else -loss

    return not best or merit(scores) > merit(best)
