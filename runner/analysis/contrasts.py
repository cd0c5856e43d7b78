"""Each variant against its baseline: who meets whom, the paired difference, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.analysis.metric import Metric
from runner.analysis.records import Run
from runner.analysis.repeats import over_repeats
from runner.analysis.resampling import RowBootstrap
from runner.analysis.settings import is_inert, key_of, spell, spellings
from runner.analysis.statistics import (
    ALPHA,
    Estimate,
    holm,
    p_beyond_margin,
    p_value,
    repeats_needed,
)
from runner.analysis.variants import Variant, determines, names_of, varying
from runner.errors import UsageError, nearest
from runner.runs.same_run import REPEAT_KEYS

OTHER_ROWS = "scored on other rows or texts"  # whose luck the seeds cannot show


@dataclass(frozen=True)
class Question:
    """What the verdicts are to answer, beside which variant is better."""

    rows: bool = False  # The luck of the held-out rows counts, as well as that of the seeds.
    margin: float | None = None  # A smaller difference does not matter.
    metrics: int = 1  # How many metrics are judged together.


@dataclass(frozen=True)
class Contrast:
    variant: Variant
    baseline: Variant
    difference: Estimate  # Variant minus baseline, over the repeats that both have.
    test_difference: float | None
    p: float | None
    p_holm: float | None
    verdict: str
    repeats_needed: int | None
    obstacle: str | None  # Why there is no verdict, although there are pairs.
    behind: str | None  # The simple baseline that the variant does not beat, if there is one.

    @property
    def sides(self) -> tuple[Variant, Variant]:
        return self.variant, self.baseline

    @property
    def in_words(self) -> str:
        """The verdict as it is shown. Beating another variant is no win while a simple answer does as well."""
        return f"better, but does not beat {self.behind}" if self.verdict == "better" and self.behind else self.verdict


def find_baselines(variants: Sequence[Variant], conditions: Sequence[str]) -> list[Variant]:
    """Return the variants that meet every KEY=VALUE."""
    runs = [variant.runs[0] for variant in variants]
    keys, chosen = varying(runs), list(variants)
    for condition in conditions:
        key, mistake = key_of(condition), f"--baseline {condition}:"
        if "=" not in condition:
            raise UsageError(f"{mistake} write it as KEY=VALUE, such as padding=fixed.")
        if key in REPEAT_KEYS or is_inert(key):
            raise UsageError(f"{mistake} {key} never makes a variant. These vary: {', '.join(keys) or 'none'}.")
        typed, names = condition.partition("=")[2], names_of(key, runs)
        swept = {variant: variant.runs[0].as_typed(key) for variant in variants}
        if not names and not any(swept.values()):
            raise UsageError(f"{mistake} these runs have no setting '{key}'. {nearest(key, keys)}")
        # A value may be written as it is stored, as it was swept, or as a label shows it.
        stored = spellings(typed) | {spell(str(Path(typed).expanduser().absolute()))}
        meeting = [variant for variant in variants if variant.settings.get(key) in stored] or [
            variant
            for variant, given in swept.items()
            if names.get(variant.settings.get(key, "")) == typed or (given and spellings(given) & spellings(typed))
        ]
        if not meeting:
            known = sorted(names.values()) or dict.fromkeys(filter(None, swept.values()))
            raise UsageError(f"{mistake} no finished run has that value. {nearest(typed, known)}")
        values = {variant.settings.get(key) for variant in meeting} - {None}
        chosen = [variant for variant in chosen if variant in meeting or variant.settings.get(key) in values]
    asked = f"--baseline {' '.join(conditions)}"
    if not chosen:
        raise UsageError(f"{asked}: no finished run meets all of these. Give each key once.")
    if len(chosen) == len(variants):
        raise UsageError(f"{asked} holds for every finished run. These vary: {', '.join(keys) or 'none'}.")
    return chosen


def match(
    variants: Sequence[Variant], baselines: Sequence[Variant], conditions: Sequence[str], axes: Sequence[str]
) -> list[tuple[Variant, Variant]]:
    """Pair each other variant with the baseline that has its setting of the other swept keys, if there is one."""
    runs = [variant.runs[0] for variant in variants]
    keys = [key for key in varying(runs) if is_named(key, conditions, runs)]
    # A key cannot be held while the baseline's changes if it decides the baseline's, as a study's arm does.
    held = [axis for axis in axes if not any(determines(runs, [axis], [key]) for key in keys)]
    pairs = []
    for variant in (variant for variant in variants if variant not in baselines):
        distances = {
            baseline: len(variant.settings.items() ^ baseline.settings.items())
            for baseline in baselines
            if all(_agree(variant, baseline, key) for key in held)
        }
        nearest_distance = min(distances.values(), default=0)
        pairs += [(variant, baseline) for baseline, distance in distances.items() if distance == nearest_distance]
    return pairs


def is_named(key: str, conditions: Sequence[str], runs: Sequence[Run]) -> bool:
    """Tell whether a condition is about this setting. One whose value is a mapping is about all that it holds."""
    return any(
        key == named or (key.startswith(f"{named}.") and all(named not in run.options for run in runs))
        for named in map(key_of, conditions)
    )


def _agree(variant: Variant, baseline: Variant, key: str) -> bool:
    """Tell whether both have the same value, or the key is part of an option that differs.

    For example, padding.buckets is part of padding=bucketed.
    """
    if variant.settings.get(key) == baseline.settings.get(key):
        return True
    group = key.partition(".")[0]
    set_in_both = all(any(key in run.overridden for run in side.runs) for side in (variant, baseline))
    return group != key and variant.settings.get(group) != baseline.settings.get(group) and not set_in_both


def judge(meetings: Sequence[tuple[Variant, Variant]], metric: Metric, question: Question) -> list[Contrast]:
    bootstrap = RowBootstrap(metric.key)
    pairs = [_pairs(variant, baseline, question) for variant, baseline in meetings]
    differences, obstacles = [], []
    for runs in pairs:
        difference, obstacle = over_repeats(metric.key, runs, (1, -1)), None
        if any(one.scored_on(metric.key) != other.scored_on(metric.key) for one, other in runs):
            obstacle = OTHER_ROWS
        elif question.rows and runs and not (obstacle := bootstrap.obstacle(runs)):
            difference = difference.widened(*bootstrap.error(runs))
        differences.append(Estimate(difference.n, difference.mean) if obstacle else difference)
        obstacles.append(obstacle)
    p_values = [p_value(difference) for difference in differences]
    corrected = holm(p_values, question.metrics)
    beyond = [p_beyond_margin(difference, question.margin) if question.margin else None for difference in differences]
    same = [p is not None and p < ALPHA for p in holm(beyond, question.metrics)]
    tests = sum(p is not None for p in p_values) * question.metrics
    contrasts = []
    for number, (variant, baseline) in enumerate(meetings):
        difference, p, p_holm = differences[number], p_values[number], corrected[number]
        verdict = (
            f"the same within {question.margin:g}" if same[number] else verdict_of(difference, p_holm, metric.mode)
        )
        on_seeds_alone = not question.rows and len({run.split for run, _ in pairs[number]}) == 1
        needed = repeats_needed(difference, tests) if verdict == "cannot tell" and on_seeds_alone else None
        on_test = over_repeats(metric.test_key, pairs[number], (1, -1)).mean
        behind = next((name for name, _, beaten in variant.simple_baselines(metric) if not beaten), None)
        contrasts.append(
            Contrast(variant, baseline, difference, on_test, p, p_holm, verdict, needed, obstacles[number], behind)
        )
    return contrasts


def _pairs(variant: Variant, baseline: Variant, question: Question) -> list[tuple[Run, Run]]:
    """Pair the runs by seed and split. Over the rows, two single runs on one split are a pair whatever their seeds."""
    if question.rows and len(variant.runs) == len(baseline.runs) == 1:
        return [(variant.runs[0], baseline.runs[0])]
    theirs = {run.repeat: run for run in baseline.runs}
    return [(run, theirs[run.repeat]) for run in variant.runs if run.repeat in theirs]


def verdict_of(difference: Estimate, p: float | None, mode: str | None) -> str:
    if p is None or difference.mean is None:
        return "no verdict"
    if p >= ALPHA:
        return "cannot tell"
    if mode is None:
        return "higher" if difference.mean > 0 else "lower"
    return "better" if (difference.mean > 0) == (mode == "max") else "worse"
