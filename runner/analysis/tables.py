"""A comparison as tables of rounded, plain text. Each output format escapes the cells in its own way."""

import math
from dataclasses import dataclass
from pathlib import Path

from runner.analysis.comparison import COSTS, Comparison
from runner.analysis.contrasts import Contrast
from runner.analysis.statistics import Estimate
from runner.analysis.variants import Variant, label, varying
from runner.console import printable

MISSING = "-"


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]  # The first column names the row.
    rows: list[list[str]]
    numeric: range = range(0)  # The columns that align to the right.
    best: frozenset[tuple[int, int]] = frozenset()  # The row and column of each cell that stands out.


def plain(text: str) -> str:
    """Return the text on one line, with no control character, and none that UTF-8 cannot hold."""
    spelled = printable(text).replace("\n", "\\n").replace("\t", "\\t")
    return spelled.encode(errors="backslashreplace").decode()


def main_tables(comparison: Comparison) -> list[Table]:
    first = overview(comparison) if comparison.further else scores(comparison)
    return [table for table in (first, *judgements(comparison), left_out(comparison)) if table.rows]


def judgements(comparison: Comparison) -> list[Table]:
    """Return the differences and the effects, for each metric."""
    return [table for part in comparison.by_metric for table in (differences(part), effects(part)) if table.rows]


def overview(comparison: Comparison) -> Table:
    """Return each metric's mean and standard deviation, as a paper has them. One metric gets its test score too."""
    metric = comparison.metric
    modes = {part.metric.key: part.metric.mode for part in comparison.by_metric}
    if metric.test_key and not comparison.further and metric.key.startswith("val/"):
        modes[metric.test_key] = metric.mode
    rows = [[variant.label, str(len(variant.runs))] for variant in comparison.variants]
    best = set()
    for column, (key, mode) in enumerate(modes.items(), start=2):
        cells = [_mean_and_sd(variant, key, _decimals(comparison, key)) for variant in comparison.variants]
        means = [variant.estimate(key).mean for variant in comparison.variants]
        top = (min if mode == "min" else max)(mean for mean in means if mean is not None)
        for number, cell in enumerate(cells):
            rows[number].append(cell)
        if mode and len(rows) > 1:
            best |= {(number, column) for number, mean in enumerate(means) if mean == top}
    header = ["variant", "n", *modes]
    return Table("Mean ± standard deviation over n runs", header, rows, range(1, len(header)), frozenset(best))


def _mean_and_sd(variant: Variant, key: str, decimals: int) -> str:
    score = variant.estimate(key)
    return _number(score.mean, decimals) + ("" if score.sd is None else f" ± {_number(score.sd, decimals)}")


def scores(comparison: Comparison) -> Table:
    metric, digits = comparison.metric, _decimals(comparison, comparison.metric.key)
    test = [metric.test_key] if metric.test_key else []
    rows = []
    for rank, variant in zip(comparison.ranks(), comparison.variants, strict=True):
        score = variant.estimate(metric.key)
        share, speed, seconds = (variant.estimate(key).mean for key in COSTS)
        rows.append(
            [variant.label, str(rank), str(score.n), _number(score.mean, digits), _number(score.sd, digits)]
            + [_interval(score, digits)]
            + [_number(variant.estimate(key).mean, _decimals(comparison, key)) for key in test]
            + [MISSING if share is None else f"{share:.1%}", _number(speed, 0)]
            + [MISSING if seconds is None else f"{seconds:,.1f}"]
        )
    header = ["variant", "rank", "n", "mean", "sd", "95% interval", *test, "padding", "tokens/s", "train s"]
    direction = {"max": " (higher is better)", "min": " (lower is better)", None: ""}[metric.mode]
    return Table(metric.key + direction, header, rows, range(1, len(header)))


def differences(comparison: Comparison) -> Table:
    metric, digits = comparison.metric, _decimals(comparison, comparison.metric.key)
    test = [metric.test_key] if metric.test_key else []
    shared = shared_baseline(comparison)
    rows = []
    for contrast in comparison.contrasts:
        name = contrast.variant.label if shared else f"{contrast.variant.label} vs {contrast.baseline.label}"
        gap = contrast.difference
        sizes = [_number(gap.mean, digits, "+"), _interval(gap, digits, "+")]
        sizes += [_number(contrast.test_difference, _decimals(comparison, key), "+") for key in test]
        rows.append([name, str(gap.n), *sizes, _p(contrast.p_holm), _verdict(contrast, digits)])
    header = ["variant", "pairs", "difference", "95% interval", *test, "p (Holm)", "verdict"]
    return Table(f"{metric.key}: variant minus {shared or 'baseline'}", header, rows, range(1, len(header) - 1))


def effects(comparison: Comparison) -> Table:
    digits = _decimals(comparison, comparison.metric.key)
    rows = [
        [effect.label, str(effect.size.n), _number(effect.size.mean, digits, "+"), _interval(effect.size, digits, "+")]
        + [_p(effect.p_holm), effect.verdict]
        for effect in comparison.effects
    ]
    header = ["change", "repeats", "effect", "95% interval", "p (Holm)", "verdict"]
    return Table(f"{comparison.metric.key}: each key's effect over the grid", header, rows, range(1, len(header) - 1))


def shared_baseline(comparison: Comparison) -> str | None:
    """Return one name for the baselines of all contrasts, where one will do."""
    baselines = {contrast.baseline for contrast in comparison.contrasts}
    if len(baselines) == 1:
        return baselines.pop().label
    names = set()
    for contrast in comparison.contrasts:
        own, baseline = (side.settings for side in contrast.sides)
        differing = [key for key in comparison.axes if baseline.get(key) != own.get(key)]
        names.add(label(baseline, differing, comparison.runs))
    return f"{names.pop()}, other settings alike" if len(names) == 1 else None


def left_out(comparison: Comparison) -> Table:
    rows = [[run.path, run.name, run.status, run.detail] for run in comparison.left_out if run.status != "pruned"]
    if pruned := [Path(run.path) for run in comparison.left_out if run.status == "pruned"]:
        rows.append([str(pruned[0].parent), f"{len(pruned)} trial(s)", "pruned", "the search stopped them early"])
    return Table("Left out", ["folder", "run", "status", "detail"], rows)


def config_differences(comparison: Comparison) -> Table:
    keys = varying(comparison.runs)
    rows = [[variant.label, *(variant.settings.get(key, MISSING) for key in keys)] for variant in comparison.variants]
    return Table("Config differences", ["variant", *keys], rows if keys else [])


def _verdict(contrast: Contrast, decimals: int) -> str:
    if contrast.obstacle:
        return f"no verdict: {contrast.obstacle}"
    if contrast.verdict == "no verdict":
        return f"no verdict: {'only one seed' if contrast.difference.n else 'no seed and split'} in common"
    if contrast.verdict != "cannot tell":
        return contrast.in_words
    low, high = contrast.difference.low or 0.0, contrast.difference.high or 0.0
    if contrast.difference.mean == contrast.difference.sd == 0:
        return "cannot tell: identical scores"
    return f"cannot tell: rules out a difference over {_number(max(-low, high), decimals)}"


def rounded(comparison: Comparison, value: float | None, key: str | None = None, sign: str = "") -> str:
    """Write a value as the tables write the comparison's metric, or the one that `key` names."""
    return _number(value, _decimals(comparison, key or comparison.metric.key), sign)


def _decimals(comparison: Comparison, key: str) -> int:
    """Return the decimals that show four digits of the largest value, so that a column lines up."""
    largest = max(abs(run.number(key) or 0.0) for run in comparison.runs)
    return max(0, 3 - math.floor(math.log10(largest or 1.0)))


def _number(value: float | None, decimals: int, sign: str = "") -> str:
    if value is None:
        return MISSING
    if 0 < abs(value) < 10**-decimals or abs(value) >= 1e12:  # Rounded to zero, it would hide its side of zero.
        return f"{value:{sign}.1e}"
    return f"{value:{sign},.{decimals}f}"


def _interval(value: Estimate, decimals: int, sign: str = "") -> str:
    if value.low is None:
        return MISSING
    return f"{_number(value.low, decimals, sign)} to {_number(value.high, decimals, sign)}"


def _p(p: float | None) -> str:
    return MISSING if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"
