"""The report's figures, as SVG."""

import io
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from runner.analysis.comparison import Comparison
from runner.analysis.records import Run, as_number
from runner.analysis.settings import shortened, spell
from runner.analysis.tables import differences as differences_table
from runner.analysis.tables import plain
from runner.analysis.variants import Variant
from runner.console import notice
from runner.runs.folder import AXIS, RunFolder

MOST_VARIANTS = 20  # Ten colours in two styles; more lines than that cannot be told apart.
_MOST_POINTS = 100  # of a learning curve
_WIDTH = 11.0
_VERDICT_COLOURS = {"better": "#1a7f37", "worse": "#c62828", "higher": "#0b5cad", "lower": "#0b5cad"}
_STYLE = {
    "text.parse_math": False,  # Or a label with two dollar signs is read as a formula.
    "svg.fonttype": "none",
    "svg.hashsalt": "runner",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
}


def svg(draw: Callable[[Comparison], Figure | None], comparison: Comparison) -> str:
    """Empty if there is nothing to draw."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, with its own fonts.
        if (figure := draw(comparison)) is None:
            return ""
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "<svg" + text.getvalue().partition("<svg")[2]


def differences(comparison: Comparison) -> Figure | None:
    if not comparison.contrasts:
        return None
    table = differences_table(comparison)
    labels = [_wrapped(row[0]) for row in table.rows]
    row_height = 0.14 + 0.18 * max(label.count("\n") + 1 for label in labels)
    figure = Figure((_WIDTH, 0.9 + row_height * len(labels)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="black", linewidth=0.8)
    for row, contrast in enumerate(comparison.contrasts):
        colour, value = _VERDICT_COLOURS.get(contrast.in_words, "#666666"), contrast.difference
        if value.low is not None and value.high is not None:
            axes.plot([value.low, value.high], [row, row], color=colour, linewidth=2)
        if value.mean is not None:
            axes.plot(value.mean, row, "o", color=colour)
        axes.text(1.01, row, contrast.verdict, color=colour, va="center", transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel=_wrapped(table.title, 90))
    return figure


def read_curves(run: Run, keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Return a [2, points] array of epochs and values for each key that the run logged."""
    folder = RunFolder(run.path)
    try:
        points = [point for point in folder.metrics() if as_number(point.get(AXIS)) is not None]
    except (OSError, ValueError, AttributeError) as error:
        notice(f"The learning curves leave out {folder.metrics_file}, which cannot be read: {error}")
        return {}
    curves = {}
    for key in keys:
        # A resumed run may log an epoch again; the later value is the one that it went on from.
        values = {point[AXIS]: point[key] for point in points if as_number(point.get(key)) is not None}
        if values:
            blocks = np.array_split(np.array(sorted(values.items()), dtype=float), min(len(values), _MOST_POINTS))
            curves[key] = np.stack([block.mean(axis=0) for block in blocks], axis=1)
    return curves


def band(curves: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return epochs, mean and standard deviation where every run has points: a mean of fewer runs would jump."""
    epochs = np.unique(np.concatenate([curve[0] for curve in curves]))
    first, last = max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves)
    epochs = epochs[(epochs >= first) & (epochs <= last)]
    if len(epochs) > _MOST_POINTS:
        epochs = np.linspace(epochs[0], epochs[-1], _MOST_POINTS)
    values = np.stack([np.interp(epochs, *curve) for curve in curves])
    return epochs, values.mean(axis=0), values.std(axis=0, ddof=min(1, len(curves) - 1))


def learning_curves(comparison: Comparison) -> Figure | None:
    variants = comparison.variants[:MOST_VARIANTS]
    scores = comparison.metric.key.replace("test/", "val/", 1), str(comparison.runs[0].results.get("monitor"))
    wanted = list(dict.fromkeys([*(key for key in scores if key.startswith("val/")), "val/loss", "train/loss"]))
    logged = {run: read_curves(run, wanted) for variant in variants for run in variant.runs}
    if not (keys := [key for key in wanted if any(key in curves for curves in logged.values())]):
        return None
    figure = _with_legend(variants)
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        axes.set(xlabel=AXIS, title=plain(key))
        for index, variant in enumerate(variants):
            if not (curves := [logged[run][key] for run in variant.runs if key in logged[run]]):
                continue
            look = _look(index)
            epochs, mean, sd = band(curves)
            axes.fill_between(epochs, mean - sd, mean + sd, color=look["color"], alpha=0.15, linewidth=0)
            axes.plot(epochs, mean, **look, markersize=3 if len(epochs) < 30 else 0)
            for curve in curves:
                tail = curve[:, curve[0] >= epochs[-1]] if len(epochs) else curve
                axes.plot(*tail, color=look["color"], linewidth=0.6, alpha=0.6)
    return figure


def quality_against_time(comparison: Comparison) -> Figure | None:
    variants, keys = comparison.variants[:MOST_VARIANTS], ("time/train_s", comparison.metric.key)
    if keys[0] == keys[1]:
        keys = keys[0], str(comparison.runs[0].results.get("monitor"))
    points = [[[run.number(key) for key in keys] for run in variant.runs] for variant in variants]
    points = [[point for point in own if None not in point] for own in points]
    if not any(points):
        return None
    figure = _with_legend(variants)
    axes = figure.subplots()
    for index, own in enumerate(map(np.array, points)):
        if len(own):
            look: dict = _look(index) | {"linestyle": "none"}
            axes.plot(*own.T, **look, markersize=4, alpha=0.45)
            axes.plot(*own.mean(axis=0), **look, markersize=10, markeredgecolor="white")
    axes.set(xlabel="training time in seconds", ylabel=plain(keys[1]))
    axes.set_xlim(0, axes.get_xlim()[1] * 1.02)
    return figure


def score_against_keys(search: Mapping[str, Any], comparison: Comparison) -> Figure | None:
    """Draw a search's trials over each key, coloured by how far they came."""
    trials = [trial for trial in search.get("trials", []) if trial["scores"] and trial["scores"][-1] is not None]
    if not trials:
        return None
    importance, rungs = search.get("importance") or {}, search["rungs"]
    keys = sorted(search["space"], key=lambda key: -importance.get(key, 0))
    columns = min(3, len(keys))
    figure = Figure((_WIDTH, 0.4 + 3.2 * (lines := -(-len(keys) // columns))), layout="constrained")
    grid = figure.subplots(lines, columns, sharey=True, squeeze=False)
    colours = matplotlib.colormaps["Blues"](np.linspace(1, 0.4, len(rungs))[::-1])
    for axes, key in zip(grid.flat, keys, strict=False):
        space, places = search["space"][key], np.zeros(len(trials))
        if choices := [spell(choice) for choice in space.get("choices", [])]:
            places[:] = [choices.index(spell(trial["values"][key])) for trial in trials]
            axes.set_xticks(range(len(choices)), [_wrapped(shortened(choice), 16) for choice in choices])
            axes.set_xlim(-0.5, len(choices) - 0.5)
        else:
            places[:] = [trial["values"][key] for trial in trials]
            axes.set_xscale("log" if space.get("log") else "linear")
            if space.get("log"):
                decades = np.log10(places.max() / places.min())
                axes.xaxis.set_major_locator(LogLocator(subs=(1,) if decades > 2.5 else (1, 2, 5)))
                axes.xaxis.set_major_formatter("{x:g}")  # or it would be labelled with formulas
                axes.xaxis.set_minor_formatter("")
        for trial, place in zip(trials, places, strict=True):
            axes.plot(place, trial["scores"][-1], "o", color=colours[len(trial["scores"]) - 1])
            if trial["folder"] == search.get("best_trial"):
                axes.plot(place, trial["scores"][-1], "o", markersize=13, markerfacecolor="none", color="#d95f02")
        axes.set_xlabel(plain(key) + (f" (importance {importance[key]:.0%})" if key in importance else ""))
    for axes in grid.flat[len(keys) :]:
        axes.remove()
    for axes in grid[:, 0]:
        axes.set_ylabel(plain(search["metric"]))
    handles = [Line2D([], [], marker="o", linestyle="none", color=colour) for colour in colours]
    handles.append(Line2D([], [], marker="o", linestyle="none", markersize=11, markerfacecolor="none", color="#d95f02"))
    labels = [*(f"stopped at {rung:.0%}" if rung < 1 else "ran to its end" for rung in rungs), "chosen"]
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    return figure


def _look(index: int) -> dict:
    return {"color": f"C{index % 10}", "linestyle": "-" if index < 10 else "--", "marker": "o" if index < 10 else "s"}


def _with_legend(variants: Sequence[Variant]) -> Figure:
    labels = [_wrapped(variant.label) for variant in variants]
    columns = max(1, min(4, 110 // (6 + max(len(line) for label in labels for line in label.split("\n")))))
    lines = -(-len(labels) // columns) * max(label.count("\n") + 1 for label in labels)
    figure = Figure((_WIDTH, 3.8 + 0.22 * lines), layout="constrained")
    handles = [Line2D([], [], **_look(index)) for index in range(len(labels))]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _wrapped(text: str, width: int = 48) -> str:
    return textwrap.fill(plain(text), width, max_lines=4, placeholder="...", break_on_hyphens=False)
