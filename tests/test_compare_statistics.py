"""compare's statistics, against scipy.stats and on simulated sweeps."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from runner.analysis.contrasts import judge
from runner.analysis.metric import Metric
from runner.analysis.records import Run
from runner.analysis.statistics import Estimate, estimate, holm, p_value, repeats_needed
from runner.analysis.variants import Variant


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
    assert repeats_needed(Estimate(3, -size, 1.0), tests) == pytest.approx(n[power >= 0.8][0], abs=1)


def simulated_verdicts(generator, effects, seeds):
    """A seed's luck is shared by all variants, as its initial weights are. The first variant is the baseline."""
    scores = np.array(effects)[:, None] + generator.normal(0, 3, seeds) + generator.normal(size=(len(effects), seeds))
    baseline, *others = (
        Variant("", [Run(Path(), {}, (seed,), frozenset(), frozenset(), {"val/auc": x}) for seed, x in enumerate(row)])
        for row in scores.tolist()
    )
    return [each.verdict for each in judge([(each, baseline) for each in others], Metric("val/auc", "max", None))]


@pytest.mark.parametrize(("variants", "seeds"), [(2, 3), (6, 5)])
def test_at_most_about_one_sweep_in_twenty_gets_a_false_verdict(monkeypatch, variants, seeds):
    monkeypatch.setattr("runner.analysis.contrasts.repeats_needed", lambda *_: None)  # Most of a sweep's cost.
    generator = np.random.default_rng(0)
    share = np.mean([set(simulated_verdicts(generator, [0] * variants, seeds)) != {"cannot tell"} for _ in range(2000)])
    assert 0.025 < share < 0.0625  # 5% and 2.5 standard errors. Uncorrected, six variants give 19%.


def test_a_planted_difference_is_found():
    generator = np.random.default_rng(0)
    sweeps = [simulated_verdicts(generator, [0, 5, 0, -5], 5) for _ in range(100)]
    assert np.mean([each == ["better", "cannot tell", "worse"] for each in sweeps]) > 0.85
