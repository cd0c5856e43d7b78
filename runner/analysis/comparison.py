"""Compares finished runs: what differs, by how much, and whether it is more than noise."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

from runner.analysis import cautions
from runner.analysis.contrasts import Contrast, Question, find_baselines, is_named, judge, match
from runner.analysis.effects import Effect, grid_effects
from runner.analysis.metric import Metric, choose_metric
from runner.analysis.records import LeftOut, Run, read_runs
from runner.analysis.variants import Variant, group, names_of
from runner.errors import UsageError
from runner.runs.migrate import stamped

COSTS = ("padding/share", "speed/real_tokens_per_s", "time/train_s")
_ESTIMATE = ("n", "mean", "sd", "low", "high")
_CONTRAST = (
    *("baseline", "pairs", "difference", "difference_sd", "difference_low", "difference_high", "test_difference"),
    *("p", "p_holm", "verdict", "repeats_needed"),
)


@dataclass(frozen=True)
class Comparison:
    metric: Metric
    axes: list[str]  # The settings that name the variants.
    variants: list[Variant]  # The best first.
    baseline: list[str]
    contrasts: list[Contrast]
    left_out: list[LeftOut]
    notes: list[str]
    question: Question = Question()
    effects: list[Effect] = field(default_factory=list)
    further: list["Comparison"] = field(default_factory=list)  # The same runs by each further metric.

    @property
    def by_metric(self) -> list["Comparison"]:
        return [self, *self.further]

    @property
    def runs(self) -> list[Run]:
        return [run for variant in self.variants for run in variant.runs]

    def ranks(self) -> list[int]:
        """Return the rank of each variant. Equal means share one."""
        means = [variant.estimate(self.metric.key).mean for variant in self.variants]
        return [means.index(mean) + 1 for mean in means]

    def table(self) -> tuple[list[str], list[list]]:
        """Return a header and unrounded rows: one for each metric, variant and baseline that the variant meets."""
        header = ["rank", "variant", "metric", *_ESTIMATE, *self._beside(), *(_CONTRAST if self.baseline else ())]
        rows = []
        for part in self.by_metric:
            for summary, variant in zip(part._summaries(), part.variants, strict=True):
                for contrast in [_flat(contrast) for contrast in part.contrasts if contrast.variant is variant] or [{}]:
                    row = summary | contrast | {"metric": part.metric.key}
                    rows.append([row.get(column) for column in header])
        return header, rows

    def as_dict(self) -> dict[str, Any]:
        details = [
            {
                "settings": {key: variant.settings.get(key) for key in self.axes},
                "runs": [{"path": str(run.path), "value": run.number(self.metric.key)} for run in variant.runs],
            }
            for variant in self.variants
        ]
        return {
            **stamped({}),
            "metric": self.metric.key,
            "mode": self.metric.mode,
            "test_metric": self.metric.test_key,
            "varying": self.axes,
            "baseline": self.baseline,
            "variants": [summary | more for summary, more in zip(self._summaries(), details, strict=True)],
            "differences": [{"variant": contrast.variant.label} | _flat(contrast) for contrast in self.contrasts],
            "rows": self.question.rows,
            "margin": self.question.margin,
            "effects": [_flat_effect(effect) for effect in self.effects],
            "further_metrics": [part.as_dict() for part in self.further],
            "left_out": [asdict(run) for run in self.left_out],
            "notes": self.notes,
        }

    def _beside(self) -> list[str]:
        return [key for key in (self.metric.test_key, *COSTS) if key]

    def _summaries(self) -> list[dict[str, Any]]:
        return [
            {"rank": rank, "variant": variant.label}
            | dict(zip(_ESTIMATE, astuple(variant.estimate(self.metric.key)), strict=False))
            | {key: variant.estimate(key).mean for key in self._beside()}
            for rank, variant in zip(self.ranks(), self.variants, strict=True)
        ]


def _flat(contrast: Contrast) -> dict[str, Any]:
    difference = astuple(contrast.difference)[: len(_ESTIMATE)]
    tested = contrast.test_difference, contrast.p, contrast.p_holm, contrast.verdict, contrast.repeats_needed
    return dict(zip(_CONTRAST, (contrast.baseline.label, *difference, *tested), strict=True))


def _flat_effect(effect: Effect) -> dict[str, Any]:
    size = dict(zip(_ESTIMATE, astuple(effect.size), strict=False))
    return {"effect": effect.label, "keys": effect.keys, **size, "p_holm": effect.p_holm, "verdict": effect.verdict}


def compare(
    folders: Sequence[Path],
    baseline: Sequence[str] = (),
    metric: str | Sequence[str] | None = None,
    rows: bool = False,
    margin: float | None = None,
) -> Comparison:
    """Compare the runs in some folders, each of which is a run, a sweep, or holds them.

    `baseline` is a list of KEY=VALUE that must all hold. Of several metrics, the first ranks the variants.
    """
    finished, left_out = read_runs(folders)
    if not finished:
        listed = "".join(f"\n  {run.path}: {run.status} {run.detail}".rstrip() for run in left_out[:10])
        raise UsageError(
            f"No run has finished, out of {len(left_out)}. Go on with: python -m runner resume DIR{listed}"
        )
    keys: list[str | None] = [*dict.fromkeys([metric] if isinstance(metric, str) else metric or ())] or [None]
    question = Question(rows, margin, len(keys))
    first, *further = (_by_one_metric(finished, left_out, baseline, key, question) for key in keys)
    notes = list(dict.fromkeys(note for part in (first, *further) for note in part.notes))
    return replace(first, further=further, notes=notes)


def first_value(runs: Sequence[Run], key: str) -> str:
    """Return KEY=VALUE for the value that was swept first. No score decides it, so it makes a fair baseline."""
    in_order = sorted(runs, key=lambda run: (len(run.path.name), run.path.name))
    return f"{key}={names_of(key, runs)[next(run.settings[key] for run in in_order if key in run.settings)]}"


def _by_one_metric(
    finished: Sequence[Run], left_out: list[LeftOut], baseline: Sequence[str], key: str | None, question: Question
) -> Comparison:
    metric = choose_metric(finished, key, prefer_test=question.rows)
    if question.rows and not metric.key.startswith(("val/", "test/")):
        raise UsageError(f"--rows cannot apply to {metric.key}, which is no score of held-out rows. Leave one out.")
    runs = [run for run in finished if run.number(metric.key) is not None]
    left_out = left_out + [run.left_out("no score", f"has no {metric.key}") for run in finished if run not in runs]
    as_found, axes, duplicates = group(runs, metric.key)
    means = {variant: variant.estimate(metric.key).mean or 0.0 for variant in as_found}
    variants = sorted(means, key=means.__getitem__, reverse=metric.mode != "min")

    notes = [*cautions.about_simple_baselines(variants, metric), *cautions.about_code(runs)]
    notes += [*cautions.about_scores(variants, metric), *cautions.about_names(runs, axes)]
    notes += cautions.about_spread(variants, question)
    if not baseline and (question.rows or question.margin):
        if not axes:
            raise UsageError("--rows and --margin judge differences, and these runs all have the same settings.")
        baseline = [f"{axis}={value}" for axis, value in as_found[0].settings.items() if axis in axes]
        notes.append(f"The baseline is the first variant found, {as_found[0].label}. --baseline picks another.")
    contrasts, baselines = [], []
    if baseline:
        baselines = find_baselines(variants, baseline)
        contrasts = judge(match(variants, baselines, baseline, axes), metric, question)
        free = [axis for axis in axes if not is_named(axis, baseline, runs)]
        notes += cautions.about_contrasts(
            [variant for variant in variants if variant not in baselines], contrasts, free, question
        )
    elif axes:
        example = shlex.quote(first_value(runs, axes[0]))
        notes.append(f"A rank is not a verdict. For verdicts give compare a baseline, such as --baseline {example}")
    baselines_first = sorted(as_found, key=lambda variant: variant not in baselines)
    effects = grid_effects(baselines_first, axes, metric, question.metrics)
    if effects:
        notes.append(
            "A key's effect is averaged over the other keys, and an interaction (x) is how much one effect changes "
            "with the other key. Their intervals are over the repeats alone."
        )
    left_out += duplicates
    return Comparison(metric, axes, variants, list(baseline), contrasts, left_out, notes, question, effects)
