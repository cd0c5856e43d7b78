"""A comparison as one HTML file, with no script and nothing to fetch."""

from functools import partial
from html import escape
from pathlib import Path

from runner.analysis import figures, tables
from runner.analysis.answer import answer
from runner.analysis.comparison import Comparison
from runner.analysis.records import Run
from runner.analysis.tables import MISSING, Table
from runner.runs.folder import SEARCH_FILE, RunFolder, read_versioned
from runner.runs.spreadsheet import read_csv

_MOST_CLASSES, _MOST_CONFUSIONS = 1000, 20
_LONGEST_UNFOLDED, _ROWS_ABOVE_A_FOLD = 12, 6
_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 1100px; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem; margin-bottom: 0 }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
p, li { color: #4b535d }
p { margin: .3rem 0 }
.answer { margin: 1rem 0; padding: .6rem 1rem; background: #f6f8fa; border-left: 4px solid #0b5cad }
.answer p { color: #1f2328; font-size: 16px; margin: .5rem 0 }
summary { cursor: pointer; color: #0b5cad; padding: .3rem .6rem }
.wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; text-align: left; border-bottom: 1px solid #e4e7eb }
th { border-bottom-color: #1f2328; vertical-align: bottom }
tbody tr:hover { background: #f6f8fa }
.number { text-align: right; white-space: nowrap }
.better { color: #1a7f37; font-weight: 600 }
.worse { color: #c62828; font-weight: 600 }
svg { width: 100%; min-width: 700px; height: auto; margin-top: .5rem }
</style>"""


def html(comparison: Comparison) -> str:
    title = _text(f"Comparison by {', '.join(comparison.axes)}" if comparison.axes else "Summary of one variant")
    if len(comparison.runs) == 1:
        title = _text(f"Run {comparison.runs[0].results.get('name') or comparison.runs[0].path}")
    variants = len(comparison.variants)
    best = f" Only the best {figures.MOST_VARIANTS} variants are drawn." if variants > figures.MOST_VARIANTS else ""
    search = _search_of(comparison)
    parts = [
        _HEAD,
        f"<title>{title}</title>\n<h1>{title}</h1>",
        f'<div class="answer">{"".join(f"<p>{_text(part)}</p>" for part in answer(comparison, search))}</div>',
        f"<p>Runs: {len(comparison.runs)}. Variants: {variants}. Left out: {len(comparison.left_out)}.</p>",
        _table(tables.overview(comparison)) if comparison.further else "",
        _table(tables.scores(comparison)),
        *map(_table, tables.judgements(comparison)),
        _figure("", "Paired differences with their 95% intervals.", figures.svg(figures.differences, comparison)),
        f"<ul>{''.join(f'<li>{_text(note)}</li>' for note in comparison.notes)}</ul>",
        _figure(
            "The score against each key",
            "Each mark is a trial, with its last score. Only trials that came equally far can be compared.",
            figures.svg(partial(figures.score_against_keys, search), comparison),
        ),
        *map(_table, _tables_of_run(comparison.variants[0].runs[0], named=len(comparison.runs) > 1)),
        _figure(
            "Learning curves",
            "The mean and one standard deviation, as far as all of a variant's runs got. "
            f"Thin lines are the runs that went on.{best}",
            figures.svg(figures.learning_curves, comparison),
        ),
        _figure(
            "Quality against time",
            f"Small marks are runs, and large ones are means.{best}",
            figures.svg(figures.quality_against_time, comparison),
        ),
        _table(tables.config_differences(comparison)),
        _table(tables.left_out(comparison)),
        "</html>\n",
    ]
    return "\n".join(filter(None, parts))


def _search_of(comparison: Comparison) -> dict:
    """Return the record of the search that the runs belong to, if they all belong to one."""
    file, *others = {run.path.absolute().parent / SEARCH_FILE for run in comparison.runs}
    return read_versioned(file) if not others and file.is_file() else {}


def _text(text: str) -> str:
    return escape(tables.plain(text))


def _table(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        kinds = (
            "number" if index in table.numeric else cell if cell in ("better", "worse") else "text"
            for index, cell in enumerate(cells)
        )
        marked = (f'<{tag} class="{kind}">{_text(cell)}</{tag}>' for kind, cell in zip(kinds, cells, strict=True))
        return f"<tr>{''.join(marked)}</tr>\n"

    def part(rows: list[list[str]]) -> str:
        inside = f"<thead>{row(table.header, 'th')}</thead><tbody>{''.join(row(cells, 'td') for cells in rows)}</tbody>"
        return f'<div class="wide"><table>{inside}</table></div>'

    heading = f"<h2>{_text(table.title)}</h2>\n"
    if len(table.rows) <= _LONGEST_UNFOLDED:
        return heading + part(table.rows) if table.rows else ""
    shown, rest = table.rows[:_ROWS_ABOVE_A_FOLD], table.rows[_ROWS_ABOVE_A_FOLD:]
    return f"{heading}{part(shown)}<details><summary>{len(rest):,} more rows</summary>{part(rest)}</details>"


def _figure(title: str, caption: str, svg: str) -> str:
    heading = f"<h2>{title}</h2>\n" if title else ""
    return f'{heading}<div class="wide" role="img" aria-label="{caption}">{svg}</div>\n<p>{caption}</p>' if svg else ""


def _tables_of_run(run: Run, named: bool) -> list[Table]:
    """Return a run's test scores, classes and confusions. With `named`, they say which run it is."""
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
