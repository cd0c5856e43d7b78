"""compare's statistics, against scipy.stats and on simulated sweeps."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from runner.analysis.contrasts import Question, judge
from runner.analysis.effects import grid_effects
from runner.analysis.metric import Metric
from runner.analysis.records import Run
from runner.analysis.resampling import interval_over_rows
from runner.analysis.statistics import estimate, holm, p_beyond_margin, p_value, repeats_needed
from runner.analysis.variants import Variant
from runner.runs.row_metrics import RowMetric


@pytest.mark.parametrize("n", [2, 3, 5, 40])
@pytest.mark.parametrize("shift", [0, -1, 30])
def test_intervals_and_p_values_equal_scipys(n, shift):
    values = np.random.default_rng(n).normal(shift, size=n)
    found, expected = estimate(values.tolist()), stats.ttest_1samp(values, 0)
    assert (found.low, found.high) == pytest.approx(expected.confidence_interval(), rel=1e-10)
    assert p_value(found) == pytest.approx(expected.pvalue, rel=1e-9, abs=0)


def test_holm_steps_down_keeps_its_order_and_skips_what_was_not_tested():
    assert holm([0.01, 0.011, None, 0.03, 0.6, 0.7]) == pytest.approx([0.05, 0.05, None, 0.09, 1, 1])


@pytest.mark.parametrize(("size", "tests"), [(0.2, 1), (0.5, 1), (1.0, 4), (1.5, 10)])
def test_the_seeds_needed_give_the_stated_power(size, tests):
    n = np.arange(4, 400)
    power = stats.nct.sf(stats.t.isf(0.025 / tests, n - 1), n - 1, size * np.sqrt(n))
    assert repeats_needed(estimate([-size - 1, -size, -size + 1]), tests) == pytest.approx(n[power >= 0.8][0], abs=1)


def simulated_verdicts(generator, effects, seeds, margin=None):
    """A seed's luck is shared by all variants, as its initial weights are. The first variant is the baseline."""
    scores = np.array(effects)[:, None] + generator.normal(0, 3, seeds) + generator.normal(size=(len(effects), seeds))
    baseline, *others = (
        Variant("", [Run(Path(), {}, (seed,), frozenset(), frozenset(), {"val/auc": x}) for seed, x in enumerate(row)])
        for row in scores.tolist()
    )
    meetings, question = [(each, baseline) for each in others], Question(margin=margin)
    return [each.verdict for each in judge(meetings, Metric("val/auc", "max", None), question)]


def test_a_planted_difference_is_found():
    generator = np.random.default_rng(0)
    sweeps = [simulated_verdicts(generator, [0, 5, 0, -5], 5) for _ in range(100)]
    assert np.mean([each == ["better", "cannot tell", "worse"] for each in sweeps]) > 0.85


@pytest.mark.parametrize(("variants", "seeds"), [(2, 3), (4, 5)])
def test_a_difference_as_large_as_the_margin_is_seldom_called_the_same(variants, seeds):
    generator = np.random.default_rng(0)

    def share(effect):
        sweeps = [simulated_verdicts(generator, [0] + [effect] * (variants - 1), seeds, 8) for _ in range(500)]
        return np.mean(["the same within 8" in verdicts for verdicts in sweeps])

    assert share(8) < 0.05 and share(0) > 0.9


def test_the_margin_is_tested_as_scipys_two_one_sided_tests():
    values = np.random.default_rng(0).normal(0.3, size=6)
    sides = stats.ttest_1samp(values, 2, alternative="less"), stats.ttest_1samp(values, -2, alternative="greater")
    assert p_beyond_margin(estimate(values.tolist()), 2) == pytest.approx(2 * max(side.pvalue for side in sides))


def test_an_interval_of_two_kinds_of_luck_misses_zero_just_where_p_is_small():
    edge = estimate([-1.0, 0.0, 1.0]).widened(0.5, 30).high
    assert p_value(estimate([edge - 1, edge, edge + 1]).widened(0.5, 30)) == pytest.approx(0.05)


def grid(scores):
    """`scores` is [values of a, values of b, seeds]."""
    variants = []
    for a, b in np.ndindex(scores.shape[:2]):
        settings = {"a": str(a), "b": str(b)}
        runs = [
            Run(Path(), settings, (n,), frozenset(), frozenset(), {"x": x}) for n, x in enumerate(scores[a, b].tolist())
        ]
        variants.append(Variant("", runs))
    return {effect.label: effect for effect in grid_effects(variants, ["a", "b"], Metric("x", "max", None), 1)}


def test_a_grids_effects_are_scipys_paired_tests_and_seldom_false():
    generator = np.random.default_rng(0)
    scores = generator.normal(size=(2, 3, 5))
    scores[1, 2] += 20
    effects = grid(scores)
    main = stats.ttest_rel(scores[1].mean(axis=0), scores[0].mean(axis=0)).confidence_interval()
    both = stats.ttest_rel(scores[1, 2] - scores[0, 2], scores[1, 0] - scores[0, 0]).confidence_interval()
    for label, expected, verdict in ("a=1 vs 0", main, "better"), ("a=1 vs 0 x b=2 vs 0", both, "they interact"):
        assert (effects[label].size.low, effects[label].size.high) == pytest.approx(expected)
        assert effects[label].verdict == verdict
    null = [{effect.verdict for effect in grid(generator.normal(size=(2, 2, 3))).values()} for _ in range(1000)]
    assert np.mean([verdicts != {"cannot tell"} for verdicts in null]) < 0.067


def test_each_formula_on_a_resample_is_the_librarys_metric_on_those_rows():
    generator = np.random.default_rng(0)
    truth, predicted = generator.integers(4, size=(2, 50))
    scores, values = generator.integers(9, size=(2, 50)) / 8  # with ties
    flags = generator.integers(-1, 2, size=50)
    rows = np.random.default_rng(7).integers(50, size=50)  # the first resample of seed 7
    known = rows[flags[rows] >= 0]
    for metric, expected in [
        (RowMetric.mean(truth == predicted), metrics.accuracy_score(truth[rows], predicted[rows])),
        (RowMetric.of("macro_f1", truth, predicted), metrics.f1_score(truth[rows], predicted[rows], average="macro")),
        (RowMetric.of("auc", scores[:, None], flags[:, None]), metrics.roc_auc_score(flags[known], scores[known])),
        (RowMetric.of("pearson", scores, values), stats.pearsonr(scores[rows], values[rows]).statistic),
        (RowMetric.of("spearman", scores, values), stats.spearmanr(scores[rows], values[rows]).statistic),
        (
            RowMetric.of("root_of_ratio", (scores - values) ** 2, np.ones(50)),
            metrics.root_mean_squared_error(scores[rows], values[rows]),
        ),
    ]:
        assert metric.resampled(7)[0] == pytest.approx(expected), metric.formula


@pytest.mark.parametrize("hits", [0, 37, 40])
def test_a_share_of_the_rows_gets_wilsons_interval(hits):
    expected = stats.binomtest(hits, 40).proportion_ci(method="wilson")
    assert interval_over_rows(RowMetric.mean(np.arange(40) < hits)) == pytest.approx(expected, abs=1e-12)


def test_the_interval_of_an_auc_covers_the_true_one():
    generator, covered = np.random.default_rng(0), []
    for _ in range(200):
        flags = generator.integers(2, size=(100, 1))
        low, high = interval_over_rows(RowMetric.of("auc", flags + generator.normal(size=(100, 1)), flags))
        covered.append(low < stats.norm.cdf(2**-0.5) < high)
    assert 0.91 < np.mean(covered) < 0.99
