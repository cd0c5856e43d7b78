"""The tables of a single run: its test scores beside the baselines, its classes, and what it confuses."""

from pathlib import Path

from runner.analysis.records import Run
from runner.analysis.tables import MISSING, Table
from runner.runs.folder import RunFolder
from runner.runs.spreadsheet import read_csv

_MOST_CLASSES, _MOST_CONFUSIONS = 100, 20


def run_tables(run: Run, named: bool) -> list[Table]:
    """Return the tables of one run. With `named`, they say which run, for a report on several."""
    folder = RunFolder(run.path)
    whose = f" of {run.results.get('name')}, a run of the first variant" if named else ""
    return [
        _test_scores(run, f"Test scores{whose}"),
        _from_file(folder.classes_file, "Classes, with the lowest F1 first", _MOST_CLASSES),
        _from_file(folder.confusions_file, "The commonest confusions", _MOST_CONFUSIONS),
    ]


def _test_scores(run: Run, title: str) -> Table:
    def shown(key: str) -> str:
        number = run.number(key)
        if number is None:
            return MISSING
        return f"{number:,.0f}" if isinstance(run.results[key], int) else f"{number:,.4f}"

    keys = [key for key in run.results if key.startswith("test/") and key.count("/") == 1 and shown(key) != MISSING]
    baselines = list(dict.fromkeys(key.split("/")[1] for key in run.results if key.startswith("baseline/")))
    baselines = [name for name in baselines if any(f"baseline/{name}/{key}" in run.results for key in keys)]
    rows = []
    for key in keys:
        low, high = shown(f"interval/{key}/low"), shown(f"interval/{key}/high")
        interval = MISSING if low == MISSING else f"{low} to {high}"
        rows.append([key, shown(key), interval, *(shown(f"baseline/{name}/{key}") for name in baselines)])
    header = ["metric", "model", "95% interval over rows", *(f"{name} baseline" for name in baselines)]
    has_more = baselines or any(row[2] != MISSING for row in rows)
    return Table(title, header, rows if has_more else [], range(1, len(header)))


def _from_file(path: Path, title: str, most: int) -> Table:
    header, *rows = read_csv(path) or [[]]
    first_number = sum(name in ("label", "true", "predicted") for name in header)
    shown = [
        row[:first_number] + [f"{float(cell):.3f}" if "." in cell else cell or MISSING for cell in row[first_number:]]
        for row in rows[:most]
    ]
    return Table(title, header, shown, range(first_number, len(header)))
