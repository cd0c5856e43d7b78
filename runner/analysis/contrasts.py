"""Each variant against its baseline: who meets whom, the paired difference, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.analysis.metric import Metric
from runner.analysis.spelling import is_inert, key_of, spellings
from runner.analysis.statistics import ALPHA, Estimate, estimate, holm, p_value, repeats_needed
from runner.analysis.variants import Variant, determines, varying
from runner.errors import UsageError, nearest
from runner.runs.same_run import REPEAT_KEYS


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
    other_rows: bool  # The two were scored on different rows, whose luck the seeds cannot show.


def find_baselines(variants: Sequence[Variant], conditions: Sequence[str]) -> list[Variant]:
    """The variants that meet every KEY=VALUE."""
    keys = varying([each.runs[0] for each in variants])
    chosen = list(variants)
    for condition in conditions:
        key, mistake = key_of(condition), f"--baseline {condition}:"
        if "=" not in condition:
            raise UsageError(f"{mistake} write it as KEY=VALUE, such as padding=fixed.")
        if key in REPEAT_KEYS or is_inert(key):
            raise UsageError(f"{mistake} {key} never makes a variant. These vary: {', '.join(keys) or 'none'}.")
        values = list(dict.fromkeys(each.settings[key] for each in variants if key in each.settings))
        if not values:
            raise UsageError(f"{mistake} these runs have no setting '{key}'. {nearest(key, keys)}")
        typed = condition.partition("=")[2]
        if not (accepted := spellings(typed).intersection(values)):
            raise UsageError(f"{mistake} no finished run has that value. {nearest(typed, values)}")
        chosen = [each for each in chosen if each.settings.get(key) in accepted]
    asked = f"--baseline {' '.join(conditions)}"
    if not chosen:
        raise UsageError(f"{asked}: no finished run meets all of these. Give each key once.")
    if len(chosen) == len(variants):
        raise UsageError(f"{asked} holds for every finished run. These vary: {', '.join(keys) or 'none'}.")
    return chosen


def match(
    variants: Sequence[Variant], baselines: Sequence[Variant], conditions: Sequence[str], axes: Sequence[str]
) -> list[tuple[Variant, Variant]]:
    """Each other variant with the baseline that has its setting of the other swept keys, if there is one."""
    runs = [each.runs[0] for each in variants]
    keys = [key for key in map(key_of, conditions) if not determines(runs, [], [key])]
    # A key cannot be held while the baseline's changes if it decides the baseline's, as a study's arm does.
    held = [axis for axis in axes if not any(determines(runs, [axis], [key]) for key in keys)]
    pairs = []
    for variant in (each for each in variants if each not in baselines):
        distances = {
            each: len(variant.settings.items() ^ each.settings.items())
            for each in baselines
            if all(_agree(variant, each, key) for key in held)
        }
        pairs += [(variant, each) for each, distance in distances.items() if distance == min(distances.values())]
    return pairs


def _agree(variant: Variant, baseline: Variant, key: str) -> bool:
    """Also true where the key belongs to one of two options, as padding.buckets does to padding=bucketed."""
    if variant.settings.get(key) == baseline.settings.get(key):
        return True
    group = key.partition(".")[0]
    set_in_both = all(any(key in run.overridden for run in each.runs) for each in (variant, baseline))
    return group != key and variant.settings.get(group) != baseline.settings.get(group) and not set_in_both


def judge(pairs: Sequence[tuple[Variant, Variant]], metric: Metric) -> list[Contrast]:
    differences = [_paired(variant, baseline, metric.key) for variant, baseline in pairs]
    unlike = [_on_other_rows(variant, baseline, metric.key) for variant, baseline in pairs]
    differences = [
        Estimate(each.n, each.mean) if other else each for each, other in zip(differences, unlike, strict=True)
    ]
    p_values = [p_value(each) for each in differences]
    tests = sum(p is not None for p in p_values)
    contrasts = []
    for (variant, baseline), difference, p, p_holm, other_rows in zip(
        pairs, differences, p_values, holm(p_values), unlike, strict=True
    ):
        verdict = _verdict(difference, p_holm, metric.mode)
        needed = repeats_needed(difference, tests) if verdict == "cannot tell" else None
        on_test = _paired(variant, baseline, metric.test_key).mean
        contrasts.append(Contrast(variant, baseline, difference, on_test, p, p_holm, verdict, needed, other_rows))
    return contrasts


def _on_other_rows(variant: Variant, baseline: Variant, key: str) -> bool:
    theirs = {run.repeat: run.scored_on(key) for run in baseline.runs}
    return any(run.scored_on(key) != theirs[run.repeat] for run in variant.runs if run.repeat in theirs)


def _paired(variant: Variant, baseline: Variant, key: str | None) -> Estimate:
    theirs = {run.repeat: run.number(key) for run in baseline.runs}
    pairs = [(run.number(key), theirs.get(run.repeat)) for run in variant.runs]
    return estimate([one - other for one, other in pairs if one is not None and other is not None])


def _verdict(difference: Estimate, p: float | None, mode: str | None) -> str:
    if p is None or difference.mean is None:
        return "no verdict"
    if p >= ALPHA:
        return "cannot tell"
    if mode is None:
        return "higher" if difference.mean > 0 else "lower"
    return "better" if (difference.mean > 0) == (mode == "max") else "worse"
