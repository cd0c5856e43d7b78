"""Compares finished runs: what differs, by how much, and whether it is more than noise."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

from runner.analysis import cautions
from runner.analysis.contrasts import Contrast, find_baselines, judge, match
from runner.analysis.metric import Metric, choose_metric
from runner.analysis.records import LeftOut, Run, read_runs
from runner.analysis.spelling import key_of
from runner.analysis.variants import Variant, group
from runner.errors import UsageError
from runner.runs.folder import FORMAT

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

    @property
    def runs(self) -> list[Run]:
        return [run for variant in self.variants for run in variant.runs]

    def ranks(self) -> list[int]:
        """Of each variant. Equal means share one."""
        means = [each.estimate(self.metric.key).mean for each in self.variants]
        return [means.index(mean) + 1 for mean in means]

    def table(self) -> tuple[list[str], list[list]]:
        """Columns and unrounded rows: one a variant, or one for each baseline that it meets."""
        header = ["rank", "variant", "metric", *_ESTIMATE, *self._beside(), *(_CONTRAST if self.baseline else ())]
        rows = []
        for summary, variant in zip(self._summaries(), self.variants, strict=True):
            for contrast in [_flat(each) for each in self.contrasts if each.variant is variant] or [{}]:
                row = summary | contrast | {"metric": self.metric.key}
                rows.append([row.get(column) for column in header])
        return header, rows

    def as_dict(self) -> dict[str, Any]:
        details = [
            {
                "settings": {key: each.settings.get(key) for key in self.axes},
                "runs": [{"path": str(run.path), "value": run.number(self.metric.key)} for run in each.runs],
            }
            for each in self.variants
        ]
        return {
            "format": FORMAT,
            "metric": self.metric.key,
            "mode": self.metric.mode,
            "test_metric": self.metric.test_key,
            "varying": self.axes,
            "baseline": self.baseline,
            "variants": [summary | more for summary, more in zip(self._summaries(), details, strict=True)],
            "differences": [{"variant": each.variant.label} | _flat(each) for each in self.contrasts],
            "left_out": [asdict(each) for each in self.left_out],
            "notes": self.notes,
        }

    def _beside(self) -> list[str]:
        return [key for key in (self.metric.test_key, *COSTS) if key]

    def _summaries(self) -> list[dict[str, Any]]:
        return [
            {"rank": rank, "variant": each.label}
            | asdict(each.estimate(self.metric.key))
            | {key: each.estimate(key).mean for key in self._beside()}
            for rank, each in zip(self.ranks(), self.variants, strict=True)
        ]


def _flat(each: Contrast) -> dict[str, Any]:
    tested = each.test_difference, each.p, each.p_holm, each.verdict, each.repeats_needed
    return dict(zip(_CONTRAST, (each.baseline.label, *astuple(each.difference), *tested), strict=True))


def compare(folders: Sequence[Path], baseline: Sequence[str] = (), metric: str | None = None) -> Comparison:
    """Each folder is a run, a sweep, or holds them. `baseline` is a list of KEY=VALUE that must all hold."""
    finished, left_out = read_runs(folders)
    if not finished:
        listed = "".join(f"\n  {each.path}: {each.status} {each.detail}".rstrip() for each in left_out[:10])
        raise UsageError(
            f"No run has finished, out of {len(left_out)}. Go on with: python -m runner resume DIR{listed}"
        )
    chosen = choose_metric(finished, metric)
    runs = [run for run in finished if run.number(chosen.key) is not None]
    left_out += [run.left_out("no score", f"has no {chosen.key}") for run in finished if run not in runs]
    variants, axes, duplicates = group(runs, chosen.key)
    variants.sort(key=lambda each: each.estimate(chosen.key).mean or 0.0, reverse=chosen.mode != "min")

    notes = [*cautions.about_scores(variants, chosen), *cautions.about_names(runs, axes)]
    notes += cautions.about_spread(variants)
    contrasts = []
    if baseline:
        baselines = find_baselines(variants, baseline)
        contrasts = judge(match(variants, baselines, baseline, axes), chosen)
        free = [key for key in axes if key not in map(key_of, baseline)]
        notes += cautions.about_contrasts([each for each in variants if each not in baselines], contrasts, free)
    elif axes:
        first = next(run.settings[axes[0]] for run in runs if axes[0] in run.settings)
        example = shlex.quote(f"{axes[0]}={first}")
        notes.append(f"A rank is not a verdict. For verdicts give compare a baseline, such as --baseline {example}")
    return Comparison(chosen, axes, variants, list(baseline), contrasts, left_out + duplicates, notes)
