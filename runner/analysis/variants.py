"""Groups runs into variants, which differ only in their repeats, and names each by what sets it apart."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from runner.analysis.metric import Metric
from runner.analysis.records import LeftOut, Run
from runner.analysis.repeats import over_repeats
from runner.analysis.settings import short_names
from runner.analysis.statistics import Estimate
from runner.errors import UsageError

BASELINE_NAMES = {
    "constant": "the constant answer",
    "linear": "the TF-IDF linear model",
    "frozen": "the regression on the frozen model",
}


@dataclass(frozen=True, eq=False)
class Variant:
    label: str
    runs: list[Run]

    @property
    def settings(self) -> dict[str, str]:
        return self.runs[0].settings

    def estimate(self, key: str | None) -> Estimate:
        return over_repeats(key, [[run] for run in self.runs])

    def simple_baselines(self, metric: Metric) -> list[tuple[str, float, bool]]:
        """Return each simple answer that the runs were measured against, its score, and if theirs is better."""
        ours, found = self.estimate(metric.key).mean, []
        for key in self.runs[0].results:
            section, name, score, *_ = [*key.split("/", 2), "", ""]
            theirs = self.estimate(key).mean if (section, score) == ("baseline", metric.key) else None
            if metric.mode and ours is not None and theirs is not None:
                beats = ours > theirs if metric.mode == "max" else ours < theirs
                found.append((BASELINE_NAMES.get(name, f"the {name} baseline"), theirs, beats))
        return found


def group(runs: Sequence[Run], metric: str) -> tuple[list[Variant], list[str], list[LeftOut]]:
    """Return the variants, the keys that name them, and the runs that would have counted twice."""
    _check_data(runs)
    groups: dict[frozenset, dict[tuple, Run]] = {}
    duplicates = []
    for run in runs:
        first = groups.setdefault(frozenset(run.settings.items()), {}).setdefault(run.repeat, run)
        if first.number(metric) != run.number(metric):
            raise UsageError(
                f"{first.path} and {run.path} are the same run twice: equal settings, seed and split. Their {metric} "
                f"differs ({first.number(metric)} and {run.number(metric)}), so leave one of them out."
            )
        if first is not run:
            copied = first.results.get("run_id") == run.results.get("run_id")
            duplicates.append(run.left_out("duplicate", f"{'a copy' if copied else 'a rerun'} of {first.path}"))
    axes = _axes(runs)
    members = [list(by_repeat.values()) for by_repeat in groups.values()]
    return [Variant(label(repeats[0].settings, axes, runs), repeats) for repeats in members], axes, duplicates


def label(settings: dict[str, str], keys: Sequence[str], among: Sequence[Run]) -> str:
    """Name some settings, as briefly as sets them apart from those of the other runs."""
    named = " ".join(f"{key}={names_of(key, among)[settings[key]]}" for key in keys if key in settings)
    return named or (f"{', '.join(keys)} unset" if keys else "all runs")


def names_of(key: str, runs: Sequence[Run]) -> dict[str, str]:
    """Return the short name of each value that the runs have for a key."""
    return short_names(frozenset(run.settings[key] for run in runs if key in run.settings))


def varying(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if _combinations(runs, [key]) > 1]


def determines(runs: Sequence[Run], keys: Sequence[str], others: Sequence[str]) -> bool:
    """Tell whether runs that agree on `keys` always agree on `others`."""
    return _combinations(runs, [*keys, *others]) == _combinations(runs, keys)


def _combinations(runs: Sequence[Run], keys: Iterable[str]) -> int:
    return len({tuple(map(run.settings.get, keys)) for run in runs})


def _axes(runs: Sequence[Run]) -> list[str]:
    """Return the varying keys that the user set, and as few others as it takes to tell the variants apart."""
    options = {key for run in runs for key in run.options}
    overridden = {key for run in runs for key in run.overridden}

    def precedence(key: str) -> tuple[bool, bool, int]:
        # Among options the finest comes first, since a study's arm picks the options of other groups.
        return key not in options, key not in overridden, -_combinations(runs, [key]) if key in options else 0

    keys = sorted(varying(runs), key=precedence)
    axes: list[str] = []
    for key in keys:
        if key in overridden or not determines(runs, axes, [key]):
            axes.append(key)
    return axes


def _check_data(runs: Sequence[Run]) -> None:
    """Refuse runs whose data differs by no setting, which would pass for noise or for a setting's effect."""
    firsts: dict[frozenset, Run] = {}
    for run in runs:
        asked_for = frozenset(item for item in run.settings.items() if item[0].partition(".")[0] == "data")
        first = firsts.setdefault(asked_for, run)
        if first.data != run.data:
            one, other = (
                f"{side.path} (data/origin {side.results.get('data/origin')}, data/digest {side.data[0]})"
                for side in (first, run)
            )
            raise UsageError(f"{one} and {other} ran on different data. Compare each data set's runs on their own.")
