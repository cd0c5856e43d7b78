"""For a sweep over a full grid: what each key does on average, and whether that depends on the other keys."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from runner.analysis.contrasts import verdict_of
from runner.analysis.metric import Metric
from runner.analysis.repeats import over_repeats
from runner.analysis.statistics import ALPHA, Estimate, holm, p_value
from runner.analysis.variants import Variant, names_of

_MOST_KEYS = 3  # in one interaction


@dataclass(frozen=True)
class Effect:
    label: str
    keys: tuple[str, ...]  # One key for a main effect, and several for an interaction.
    size: Estimate  # Over the repeats that every variant has.
    p_holm: float | None
    verdict: str


def grid_effects(variants: Sequence[Variant], axes: Sequence[str], metric: Metric, families: int) -> list[Effect]:
    """Return nothing unless every combination of two or more keys was run and scored on the same rows.

    Each value is measured against the first variant's. An interaction is a difference of such differences.
    """
    levels = {axis: list(dict.fromkeys(variant.settings.get(axis) for variant in variants)) for axis in axes}
    if len(axes) < 2 or math.prod(map(len, levels.values())) != len(variants):
        return []
    runs = [{run.repeat: run for run in variant.runs} for variant in variants]
    repeats = [repeat for repeat in runs[0] if all(repeat in of_variant for of_variant in runs)]
    if not repeats or any(len({own[repeat].scored_on(metric.key) for own in runs}) > 1 for repeat in repeats):
        return []
    grids = [[of_variant[repeat] for of_variant in runs] for repeat in repeats]
    changes = list(_changes(levels))
    sizes = [over_repeats(metric.key, grids, _weights(variants, levels, change).tolist()) for change in changes]

    def name(key: str, value: str | None) -> str:
        return "unset" if value is None else names_of(key, grids[0])[value]

    effects = []
    for change, size, p in zip(changes, sizes, holm([p_value(size) for size in sizes], families), strict=True):
        label = " x ".join(f"{key}={name(key, value)} vs {name(key, levels[key][0])}" for key, value in change.items())
        verdict = verdict_of(size, p, metric.mode)
        if len(change) > 1 and p is not None and p < ALPHA:
            verdict = "they interact"
        effects.append(Effect(label, tuple(change), size, p, verdict))
    return effects


def _changes(levels: dict[str, list[str | None]]) -> Iterator[dict[str, str | None]]:
    for count in range(1, _MOST_KEYS + 1):
        for keys in itertools.combinations(levels, count):
            for values in itertools.product(*(levels[key][1:] for key in keys)):
                yield dict(zip(keys, values, strict=True))


def _weights(
    variants: Sequence[Variant], levels: dict[str, list[str | None]], change: dict[str, str | None]
) -> np.ndarray:
    """Take the difference along each changed key, and the mean along every other."""
    weights = np.ones(len(variants))
    for key, values in levels.items():
        own = [variant.settings.get(key) for variant in variants]
        if key in change:
            weights *= [(value == change[key]) - (value == values[0]) for value in own]
        else:
            weights /= len(values)
    return weights
