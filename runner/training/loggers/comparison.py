"""A sweep's comparison, logged as a run of its own."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from runner.training.loggers.base import Loggers, RunIdentity
from runner.training.loggers.stock import LightningLogger

if TYPE_CHECKING:
    from runner.analysis.comparison import Comparison


def log_comparison(
    loggers: Loggers, identity: RunIdentity, comparison: "Comparison | None", search: Mapping[str, Any]
) -> None:
    """Log the comparison that the console shows, and what a `search` has found, as search.json holds it."""
    # Lightning's loggers have no common way to take a table.
    logger = Loggers([one for one in loggers.members if not isinstance(one, LightningLogger)])
    summary = {f"{name}/{key}": value for name in ("best", "importance") for key, value in search.get(name, {}).items()}
    logger.start(identity, {})
    try:
        if search.get("importance"):
            logger.log_table("importance", ["key", "importance"], list(search["importance"].items()))
        if comparison is None:
            return
        header, rows = comparison.table()
        logger.log_table("comparison", header, rows)
        if comparison.contrasts:
            shown = ["variant", "baseline", "verdict", "difference", "difference_low", "difference_high", "p_holm"]
            judged = [row for row in rows if row[header.index("verdict")]]
            logger.log_table("verdicts", shown, [[row[header.index(name)] for name in shown] for row in judged])
            summary |= {"metric": comparison.metric.key, "baseline": " ".join(comparison.baseline)}
        for contrast in comparison.contrasts:
            name, gap = f"{contrast.variant.label} against {contrast.baseline.label}", contrast.difference
            summary |= {f"verdict/{name}": contrast.in_words, f"difference/{name}": gap.mean}
            summary |= {f"difference_low/{name}": gap.low, f"difference_high/{name}": gap.high}
    finally:
        logger.finish(summary, 0)
