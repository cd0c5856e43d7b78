"""With no true difference, at most 5% of comparisons say better or worse, and a real difference is still found.

Each design is simulated row by row. A variant has luck of its own on each row and group of the data, which all its
runs share, and each run has luck of its own. The verdicts are those of compare's own code.
"""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from runner.analysis import resampling
from runner.analysis.contrasts import Question, judge
from runner.analysis.effects import grid_effects
from runner.analysis.metric import Metric
from runner.analysis.records import Run
from runner.analysis.variants import Variant
from runner.runs import row_metrics
from runner.runs.row_metrics import RowMetric

COMPARISONS = 400
MOST_FALSE = 0.05 + 2 * (0.05 * 0.95 / COMPARISONS) ** 0.5  # two standard errors of the simulation


@dataclass(frozen=True)
class Design:
    score: str = "loss"
    variants: int = 2
    seeds: int = 1
    split_seeds: int = 1
    folds: int = 0
    held_out: int = 60  # of five times as many rows
    groups: int = 0  # among the held-out rows, of unequal sizes
    rows: bool = False
    noise: float = 1.0  # of a run on a row
    effect: float = 0.7  # that has to be found

    @property
    def asks_about_other_rows(self):
        return self.rows or self.split_seeds > 1 or self.folds > 0


DESIGNS = {
    "seeds": Design(seeds=5),
    "six variants": Design(seeds=5, variants=6),
    "20 split seeds": Design(split_seeds=20, noise=0.3),
    "5 folds": Design(folds=5, noise=0.3),
    "5 folds, 3 seeds": Design(folds=5, seeds=3, noise=0.3),
    "5 folds, 3 split seeds": Design(folds=5, split_seeds=3, noise=0.3),
    "a grid on split seeds": Design(variants=4, split_seeds=10, noise=0.3, effect=1.0),
    "2 seeds on 26 rows": Design("accuracy", seeds=2, held_out=26, noise=0.2, effect=4),
    "3 seeds on 26 rows": Design("accuracy", seeds=3, held_out=26, noise=0.2, effect=2),
    "2 seeds of an F1 on 26 rows": Design("f1", seeds=2, held_out=26, noise=0.2, effect=4),
    "rows": Design(rows=True, effect=1.0),
    "rows and seeds": Design(rows=True, seeds=3, effect=1.0),
    "10 rows": Design(rows=True, held_out=10, effect=3),
    "26 rows of an accuracy": Design("accuracy", rows=True, held_out=26, effect=4),
    "rows in 8 groups": Design(rows=True, groups=8, effect=2.5),
    "an accuracy in 20 groups": Design("accuracy", rows=True, held_out=200, groups=20, effect=3),
}


def groups_of(design, generator):
    sizes = generator.multinomial(design.held_out - design.groups, generator.dirichlet([8] * design.groups)) + 1
    return np.repeat(np.arange(design.groups), sizes)


def metric_of(score, margins):
    """A row is answered rightly where its margin is above zero."""
    if score == "f1":
        truth = np.arange(len(margins)) % 2
        return RowMetric.of("macro_f1", truth, np.where(margins > 0, truth, 1 - truth))
    return RowMetric.mean(margins > 0 if score == "accuracy" else -margins)


def simulate(design, generator, effect, stored):
    """Return the verdicts of one sweep, in which every variant but the first is better by `effect`."""
    size = 5 * design.held_out
    margins = np.tile(generator.normal(size=size), (design.variants, 1))
    margins[1:] += effect
    if design.asks_about_other_rows:  # seeds alone speak of these very rows, where such luck is a true difference
        margins += generator.normal(size=margins.shape)
    splits = {}
    for split_seed in range(design.split_seeds):
        parts = generator.permutation(size).reshape(5, -1)
        splits |= {(fold, split_seed): parts[fold] for fold in range(design.folds or 1)}
    groups = groups_of(design, generator) if design.groups else None
    key, variants = f"test/{design.score}", []
    for number, own in enumerate(margins):
        of_groups = 0 if groups is None else generator.normal(size=design.groups)[groups]
        settings, runs = {"a": str(number % 2), "b": str(number // 2)}, []
        for seed, (split, rows) in itertools.product(range(design.seeds), splits.items()):
            metric = metric_of(design.score, own[rows] + of_groups + design.noise * generator.normal(size=len(rows)))
            path = Path(f"/{number}/{seed}")
            stored[path] = metric if groups is None else metric.in_groups(groups)
            results = {key: metric.value(), "data/test_rows": len(rows), "data/train_rows": size - len(rows)}
            runs.append(Run(path, settings, (seed, *split), frozenset(), frozenset(), results))
        variants.append(Variant("", runs))
    by = Metric(key, "min" if design.score == "loss" else "max", None)
    if design.variants == 4:
        return [each.verdict for each in grid_effects(variants, ["a", "b"], by, 1)]
    return [each.verdict for each in judge([(each, variants[0]) for each in variants[1:]], by, Question(design.rows))]


@pytest.fixture
def stored(monkeypatch):
    """The runs' rows, which stay in memory, and fewer resamples of them."""
    metrics = {}
    monkeypatch.setattr(resampling, "read_row_metric", lambda file, name: metrics[file.parents[1]])
    monkeypatch.setattr(row_metrics, "RESAMPLES", 200)
    monkeypatch.setattr("runner.analysis.contrasts.repeats_needed", lambda *_: None)  # most of a sweep's cost
    return metrics


@pytest.mark.parametrize("name", DESIGNS)
def test_false_verdicts_are_rare_and_a_real_difference_is_found(name, stored):
    design, generator = DESIGNS[name], np.random.default_rng(0)
    null = [simulate(design, generator, 0, stored) for _ in range(COMPARISONS)]
    false = np.mean([bool({"better", "worse", "they interact"} & set(verdicts)) for verdicts in null])
    found = np.mean([simulate(design, generator, design.effect, stored)[0] == "better" for _ in range(50)])
    print(f"{name}: {false:.1%} false, {found:.0%} found")
    assert false <= MOST_FALSE and found >= 0.7


@pytest.mark.parametrize(("score", "truth"), [("loss", 0.0), ("accuracy", 0.5)])
@pytest.mark.parametrize("groups", [8, 20])
def test_a_runs_own_interval_holds_the_truth_when_its_rows_come_in_groups(score, truth, groups, stored):
    design, generator, held = Design(held_out=100, groups=groups), np.random.default_rng(0), []
    for _ in range(1000):
        own = groups_of(design, generator)
        margins = generator.normal(size=groups)[own] + 0.5 * generator.normal(size=len(own))
        if interval := resampling.interval_over_rows(metric_of(score, margins).in_groups(own)):
            held.append(interval[0] < truth < interval[1])
    print(f"{np.mean(held):.1%} of {len(held)}")
    assert len(held) > 950 and 0.93 <= np.mean(held) < 0.99
