"""The lines of a run's summary that set the model beside its baselines, and say what that means."""

from typing import Any

from runner.analysis.records import as_number
from runner.runs import directions
from runner.runs.folder import RunFolder

_NAMES = {"constant": "the constant answer", "linear": "the TF-IDF linear model"}


def baseline_scores(results: dict[str, Any]) -> list[str]:
    lines, split = [], _split(results)
    for baseline, name in _NAMES.items():
        prefix = f"baseline/{baseline}/{split}/"
        scores = {key.removeprefix(prefix): value for key, value in results.items() if key.startswith(prefix)}
        if shown := [f"{key} {value:.4f}" for key, value in scores.items() if as_number(value) is not None]:
            lines.append(f"  {split} of {name}: {'  '.join(shown)}")
    if reason := results.get("baseline/linear/skipped"):
        lines.append(f"  The TF-IDF linear model was skipped: {reason}. baseline.linear=true fits it anyway.")
    return lines


def verdicts(results: dict[str, Any], folder: RunFolder) -> list[str]:
    lines = [_still_improving(results, folder), _against(results, "linear"), _against(results, "constant")]
    return [f"  {line}" for line in lines if line]


def _split(results: dict[str, Any]) -> str:
    return "test" if results.get("data/test_rows") else "val"


def _sign(results: dict[str, Any], metric: str) -> int:
    """Return 1 if more of the metric is better, and -1 if less is."""
    stated = results.get(directions.PREFIX + metric.partition("/")[0])
    return 1 if (stated or results.get("monitor/mode")) == "max" else -1


def _against(results: dict[str, Any], baseline: str) -> str | None:
    """Judge by the monitored metric, or by the loss where that one is undefined."""
    for metric in (results["monitor"].removeprefix("val/"), "loss"):
        key = f"{_split(results)}/{metric}"
        ours, theirs = as_number(results.get(key)), as_number(results.get(f"baseline/{baseline}/{key}"))
        if ours is not None and theirs is not None:
            break
    if ours is None or theirs is None:
        return None
    low, high = (results.get(f"interval/{key}/{end}") for end in ("low", "high"))
    is_close = low is not None and high is not None and low <= theirs <= high
    gain, scores = _sign(results, metric) * (ours - theirs), f"{key} is {ours:.4f} against {theirs:.4f}"
    if baseline == "linear":
        luck = " That is within the model's 95% interval, so it may be luck." if is_close else ""
        return f"The model loses to {_NAMES[baseline]}: {scores}.{luck}" if gain < 0 else None
    advice = "It may have learned nothing. Check the labels, add rows, or train for longer."
    if gain <= 0:
        return f"Warning: the model does not beat {_NAMES[baseline]}: {scores}. {advice}"
    if is_close:
        return (
            f"Warning: the model does not clearly beat {_NAMES[baseline]}: {scores}, which is within the model's 95% "
            f"interval. {advice}"
        )
    return None


def _still_improving(results: dict[str, Any], folder: RunFolder) -> str | None:
    monitor = results["monitor"]
    if not results["progress/steps"] or results.get("best/step") != results["progress/steps"]:
        return None
    sign = _sign(results, monitor.removeprefix("val/"))
    scores = [sign * point[monitor] for point in folder.metrics() if point.get(monitor) is not None]
    if len(scores) < 2 or scores[-1] <= max(scores[:-1]):
        return None
    return (
        f"The model was still improving at its end: its last {monitor} was its best. Try a higher trainer.max_epochs."
    )
