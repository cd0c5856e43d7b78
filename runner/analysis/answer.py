"""What a comparison comes to, in a few plain sentences: the data, the winner, and whether it beats a simple answer."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.analysis.cautions import about_code
from runner.analysis.comparison import Comparison
from runner.analysis.contrasts import Contrast
from runner.analysis.records import Run
from runner.analysis.settings import shortened, spell
from runner.analysis.tables import rounded
from runner.errors import some_names
from runner.runs.folder import RunFolder


def answer(comparison: Comparison, search: Mapping[str, Any]) -> list[str]:
    """Return a paragraph for each part. `search` is what search.json holds, if the runs are a search's."""
    parts = _data(comparison), _search(search), _winner(comparison), _against_simple_answers(comparison)
    return [text for part in (*parts, about_code(comparison.runs)) if (text := " ".join(part))]


def _data(comparison: Comparison) -> Iterator[str]:
    runs = list({run.data: run for run in reversed(comparison.runs)}.values())[::-1]
    if len(runs) > 1:
        yield f"The runs read different data: {some_names(map(_data_of, runs))}."
    else:
        yield f"The data is {_data_of(runs[0])}."


def _data_of(run: Run) -> str:
    data = RunFolder(run.path).config().get("data") or {}
    name = Path(str(data.get("path") or "")).name or data.get("hub") or run.settings.get("data", "your own")
    splits = {"train": "training", "val": "validation", "test": "test"}
    sizes = [f"{rows:,.0f} {word}" for split, word in splits.items() if (rows := run.number(f"data/{split}_rows"))]
    name = f"a built-in sample that stands in for {name}" if run.on_sample else name
    return f"{name}, with {' and '.join(filter(None, [', '.join(sizes[:-1]), sizes[-1]]))} rows" if sizes else str(name)


def _search(search: Mapping[str, Any]) -> Iterator[str]:
    if search.get("best"):
        pruned = sum(trial["status"] == "pruned" for trial in search["trials"])
        best = " ".join(f"{key}={shortened(spell(value))}" for key, value in search["best"].items())
        yield f"A search tried {len(search['trials'])} settings, stopped {pruned} of them early, and chose {best}."
    if len(importance := search.get("importance") or {}) > 1:
        shares = [f"{key} ({share:.0%})" for key, share in sorted(importance.items(), key=lambda item: -item[1])]
        yield f"The keys mattered in this order: {', '.join(shares)}."
    for key, edge in (search.get("edges") or {}).items():
        yield f"The best {key} lies at the {edge} end of its range, so a wider range may do better."


def _winner(comparison: Comparison) -> Iterator[str]:
    key, (best, *others) = comparison.metric.key, comparison.variants
    score = best.estimate(key)
    size = rounded(comparison, score.mean) + (f", the mean of {score.n} runs" if score.n > 1 else "")
    has = f"{best.label} has the {'best' if comparison.metric.mode else 'highest'} {key}:"
    yield f"{has} {size}." if others else f"The model's {key} is {size}."
    if (test := comparison.metric.test_key) and (mean := best.estimate(test).mean) is not None:
        yield f"Its {test} is {rounded(comparison, mean, test)}."
    if others:
        lead = abs((score.mean or 0.0) - (others[0].estimate(key).mean or 0.0))
        yield f"Next is {others[0].label}, {f'{rounded(comparison, lead)} behind' if lead else 'level'} in {key}."
    # If the best is itself a baseline, it is the runner-up's verdict that tells.
    own = [contrast for contrast in comparison.contrasts if contrast.variant is best]
    own += [contrast for contrast in comparison.contrasts if contrast.baseline is best]
    if own:
        yield _verdict(comparison, own[0])
    elif others:
        yield "This is a rank and no verdict: the lead may be noise."


def _verdict(comparison: Comparison, contrast: Contrast) -> str:
    gap, one, other = contrast.difference, contrast.variant.label, contrast.baseline.label
    if gap.low is None:
        return f"There is no verdict on {one} against {other}: {contrast.obstacle or 'too few runs to pair'}."
    mean, low, high = (rounded(comparison, value, sign="+") for value in (gap.mean, gap.low, gap.high))
    finding = {
        "cannot tell": f"The runs cannot tell whether {one} differs from {other}",
        **{word: f"{one} is {word} than {other}, beyond noise" for word in ("better", "worse", "higher", "lower")},
    }.get(contrast.verdict, f"{one} and {other} are {contrast.verdict}")
    return f"{finding}: the difference is {mean}, with a 95% interval of {low} to {high}."


def _against_simple_answers(comparison: Comparison) -> Iterator[str]:
    who = "The winner" if len(comparison.variants) > 1 else "The model"
    for name, theirs, beats in sorted(comparison.variants[0].simple_baselines(comparison.metric), key=lambda x: x[2]):
        does = "beats" if beats else "does not beat"
        yield f"{who} {does} {name}, whose {comparison.metric.key} is {rounded(comparison, theirs)}."
        who = "It"
