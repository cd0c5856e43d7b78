"""The lines that end a run or a sweep: the scores, the baselines beside them, and what that means."""

import math
import shlex
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.analysis.records import as_number
from runner.analysis.settings import spell
from runner.analysis.variants import BASELINE_NAMES
from runner.console import excerpt, notice, printable
from runner.launch.open_data import sample_warning
from runner.launch.results import Run, command_line
from runner.runs import directions
from runner.runs.folder import BEST_CONFIG, RunFolder
from runner.runs.spreadsheet import read_csv

if TYPE_CHECKING:
    from runner.launch.sweep import SweepOutcome

_CLASSES_SHOWN, _CONFUSIONS_SHOWN = 6, 3


def show_run(run: Run) -> None:
    results = run.results
    if not results:  # the first rank, on another node, has them
        return

    def shown(key: str) -> str:
        value = results[key]
        return "undefined" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"

    if results["status"] == "pruned":
        where = f"Paused at epoch {results['progress/epoch']:.4g}"
        score = f", {results['monitor']} {shown(results['monitor'])}" if results["monitor"] in results else ""
        print(printable(f"{where}: {results['name']}{score}"))
        return
    lines = [f"Finished: {results['name']}"]
    for prefix in (*["start/val/"] * bool(results["progress/steps"]), "val/", "test/", "samples/"):
        keys = [key for key in results if key.startswith(prefix) and key.count("/") == prefix.count("/")]
        if scores := "  ".join(f"{key.removeprefix(prefix)} {shown(key)}" for key in keys):
            lines.append(f"  {prefix.partition('/')[0]:<8}{scores}")
    lines += _intervals(results) + _twins(results) + _baseline_scores(results) + _classes(RunFolder(run.folder))
    for source in (key.split("/")[1] for key in results if key.startswith("source/") and key.endswith("/share")):
        named = {
            "share": f"source/{source}/share",
            "passes": f"source/{source}/passes",
            "test loss": f"test/loss/{source}",
        }
        lines.append(
            f"  {source}: " + "  ".join(f"{name} {shown(key)}" for name, key in named.items() if key in results)
        )
    for split in ("val", "test"):
        if undefined := [key for key in results if key.startswith(f"{split}/auc/") and results[key] is None]:
            lines.append(f"  Of one class in the {split} rows, so left out of the mean: {', '.join(undefined[:8])}")
    if results["progress/steps"]:
        lines.append(
            f"  {results['progress/epoch']:.4g} epochs in {results['time/train_s']:.0f} s, best at "
            f"{results['best/epoch']:.4g}; "
            f"{results['speed/real_tokens_per_s']:,.0f} real tokens/s; padding share {shown('padding/share')}"
        )
    if "memory/optimizer_share" in results:
        lines.append(
            f"  A rank held {results['memory/weights_share']:.0%} of the weights and "
            f"{results['memory/optimizer_share']:.0%} of the optimizer's state."
        )
    folder = RunFolder(run.folder)
    kept = [list(path.iterdir()) if path.is_dir() else [path] for path in folder.checkpoints if path.exists()]
    sizes = [sum(file.stat().st_size for file in files) for files in kept]  # under fsdp, each rank has a file
    if sum(sizes) > 50e6:
        lines.append(
            f"  {len(sizes)} checkpoint(s) take {sum(sizes) / 1e6:,.0f} MB. checkpoint.keep sets how many stay."
        )
    if results["data/origin"] == "sample":
        lines.append(f"  {sample_warning(folder.config())}")
    print(printable("\n".join([*lines, *verdicts(results, folder), f"  {folder.path}"])))


def _intervals(results: dict[str, Any]) -> list[str]:
    names = [key.split("/")[2] for key in results if key.startswith("interval/test/") and key.endswith("/low")]
    shown = [
        f"{name} {results[f'interval/test/{name}/low']:.4f} to {results[f'interval/test/{name}/high']:.4f}"
        for name in [name for name in names if name != "loss"] or names
    ]
    return [f"  95% intervals over the test rows: {', '.join(shown)}"] if shown else []


def _twins(results: dict[str, Any]) -> list[str]:
    kinds = {"twins": "have a twin among the training rows", "text_seen": "were seen as text alone by an earlier run"}
    return [
        f"  {count:,} of the {results[f'data/{split}_rows']:,} {split} rows {what}."
        for split in ("val", "test")
        for kind, what in kinds.items()
        if (count := results.get(f"data/{split}_{kind}"))
    ]


def _classes(folder: RunFolder) -> list[str]:
    """Show the weakest classes and the commonest confusions. The files hold them all."""

    def rounded(share: str) -> str:
        return f"{float(share):.2f}" if share else "undefined"

    lines = []
    if rows := read_csv(folder.classes_file)[1:]:
        which = "the lowest F1 of classes.csv" if len(rows) > _CLASSES_SHOWN else "by class"
        shown = [f"{excerpt(row[0], 30)} {rounded(row[1])}/{rounded(row[2])}" for row in rows[:_CLASSES_SHOWN]]
        lines.append(f"  precision/recall, {which}: {', '.join(shown)}")
    if rows := read_csv(folder.confusions_file)[1 : 1 + _CONFUSIONS_SHOWN]:
        shown = [f"{excerpt(true, 30)} taken for {excerpt(guess, 30)} ({count})" for true, guess, count in rows]
        lines.append(f"  commonest confusions: {', '.join(shown)}")
    return lines


def show_sweep(outcome: "SweepOutcome") -> None:
    if outcome.comparison is not None:
        from runner.analysis.render import show

        show(outcome.comparison)
    for pooled in outcome.out_of_fold:
        scores = "  ".join(f"{name} {value:.4f}" for name, value in pooled.scores.items())
        which = f"{pooled.variant}, seed {pooled.seed}, split seed {pooled.split_seed}"
        print(printable(f"Out of fold, {which}: {scores}\n  {pooled.rows:,} rows in {pooled.file}"))
    for path, error in outcome.failed.items():
        notice(f"Failed: {path}: {excerpt(error, 200)}")
    if outcome.unstarted:
        notice(f"{outcome.unstarted} of the {outcome.planned} jobs did not start.")
    if (best := outcome.folder / "optimization_results.yaml").is_file():
        notice(f"The search's best settings are in {best}")
    if outcome.search:
        print(printable("\n".join(_search_findings(outcome.search, outcome.folder))))
    print(printable(str(outcome.folder)))


def _search_findings(search: dict[str, Any], folder: Path) -> list[str]:
    statuses = Counter(trial["status"] for trial in search["trials"])
    counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    best = " ".join(f"{key}={spell(value)}" for key, value in search["best"].items())
    lines = ["", f"Trials: {counts}. The best is trial {search['best_trial']}: {best}"]
    if len(search["importance"]) > 1:
        shares = ", ".join(f"{key} {share:.0%}" for key, share in search["importance"].items())
        lines.append(f"  How much each key mattered: {shares}")
    for key, edge in search["edges"].items():
        lines.append(f"  The best {key} lies at the {edge} edge of its range. Widen the range, if the key allows it.")
    if not (confirmed := search["confirmed"]):
        lines.append("  It has not been run on new seeds, so its score is too hopeful. search.confirm_seeds does that.")
    elif confirmed["is_start"]:
        lines.append("  That is the starting config: the search found nothing better.")
    else:
        gap, low, high = (confirmed.get(key) for key in ("difference", "low", "high"))
        size = "" if gap is None else f" ({search['metric']} {gap:+.4f}"
        size += "" if gap is None else ")" if low is None else f", 95% interval {low:+.4f} to {high:+.4f})"
        seeds, verdict = len(confirmed["seeds"]), confirmed.get("in_words", "no verdict")
        lines.append(f"  Against the starting config, on {seeds} new seed(s): {verdict}{size}.")
        if gap is not None and gap * (1 if search["mode"] == "max" else -1) <= 0:
            lines.append("  The starting config did at least as well there, so there is no reason to leave it.")
        elif confirmed["verdict"] != "better":
            more = f"search.confirm_seeds={max(2 * seeds, 3)}"
            lines.append(f"  More seeds may tell: python -m runner resume {shlex.quote(str(folder))} {more}")
    return [*lines, f"  To run it: python -m runner --config-name {shlex.quote(str(folder / BEST_CONFIG))}"]


def _baseline_scores(results: dict[str, Any]) -> list[str]:
    lines, split = [], _split(results)
    for baseline, name in BASELINE_NAMES.items():
        prefix = f"baseline/{baseline}/{split}/"
        scores = {key.removeprefix(prefix): value for key, value in results.items() if key.startswith(prefix)}
        if shown := [f"{key} {value:.4f}" for key, value in scores.items() if as_number(value) is not None]:
            lines.append(f"  {split} of {name}: {'  '.join(shown)}")
        if reason := results.get(f"baseline/{baseline}/skipped"):
            lines.append(f"  T{name[1:]} was skipped: {reason}. baseline.{baseline}=true fits it anyway.")
    return lines


def verdicts(results: dict[str, Any], folder: RunFolder) -> list[str]:
    lines = [_still_improving(results, folder), *(_against(results, name) for name in reversed(BASELINE_NAMES))]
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
    if baseline != "constant":
        luck = " That is within the model's 95% interval, so it may be luck." if is_close else ""
        return f"The model loses to {BASELINE_NAMES[baseline]}: {scores}.{luck}" if gain < 0 else None
    advice = "It may have learned nothing. Check the labels, add rows, or train for longer."
    if gain <= 0:
        return f"Warning: the model does not beat {BASELINE_NAMES[baseline]}: {scores}. {advice}"
    if is_close:
        return (
            f"Warning: the model does not clearly beat {BASELINE_NAMES[baseline]}: {scores}, which is within the "
            f"model's 95% interval. {advice}"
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
    if _overfits(folder.metrics()):
        return None
    return f"The model was still improving at its end: its last {monitor} was its best. {_go_on(results, folder)}"


def _overfits(points: list[dict[str, Any]]) -> bool:
    """Tell whether more epochs are no remedy. A rate that falls to 0 brings a last gain even to such a run."""
    checks = [place for place, point in enumerate(points) if point.get("val/loss") is not None]
    if len(checks) < 2:
        return False
    last = points[checks[-1]]["val/loss"]
    trained = [point["train/loss"] for point in points[checks[-2] + 1 :] if point.get("train/loss") is not None]
    has_risen = last > min(points[place]["val/loss"] for place in checks)
    return has_risen or (bool(trained) and sum(trained) / len(trained) < 0.75 * last)


def _go_on(results: dict[str, Any], folder: RunFolder) -> str:
    if not folder.last_checkpoint.exists():
        return "Try a higher trainer.max_epochs."
    longer = {"max_epochs": max(results["progress/max_epochs"], math.ceil(2 * results["progress/epoch"]))}
    if limits := [key for key in ("max_steps", "max_tokens", "max_time") if folder.config()["trainer"].get(key)]:
        longer |= dict.fromkeys(limits, "null") | {"max_steps": 2 * results["progress/steps"]}
    overrides = [f"trainer.{key}={value}" for key, value in longer.items()]
    return f"To train for twice as long: {command_line(['fork', str(folder.path), *overrides])}"
