"""A comparison on the terminal, or as the text of a Markdown, LaTeX, CSV, JSON or HTML file."""

import csv
import io
import re
from collections.abc import Iterator

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from runner.analysis.comparison import Comparison
from runner.analysis.tables import Table, judgements, left_out, main_tables, overview, plain
from runner.runs.folder import to_json
from runner.runs.spreadsheet import formula_safe

_STYLES = {"better": "bold green", "worse": "bold red"}
_GAP = 2
_WRAPPED_WIDTH = 26  # A text column counts as no wider than this: it can wrap, and a number cannot.
# An underscore inside a word has no meaning, and most keys hold one.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # After \\, these would be read as its argument.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"±": r"$\pm$"}
)


def show(comparison: Comparison) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # In a file or a pipe, a row stays on one line.
    for table in main_tables(comparison):
        console.print(_text(table.title, console, "bold"))
        for columns in _fitting(table, console.width):
            grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for index in columns:
                numeric = index in table.numeric
                title = _text(table.header[index], console)
                grid.add_column(title, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
            for row in table.rows:
                grid.add_row(*(_text(row[index], console, _STYLES.get(row[index], "")) for index in columns))
            console.print(grid, "")
    for note in comparison.notes:
        console.print(_text(note, console))


def _text(text: str, console: Console, style: str = "") -> Text:
    """Wrap a text for rich, which would read a str as markup."""
    return Text(plain(text).encode(console.encoding, "backslashreplace").decode(console.encoding), style)


def _fitting(table: Table, room: int) -> Iterator[list[int]]:
    """Yield the columns in as many parts as the terminal's width needs, each led by the first."""
    widths = [max(map(cell_len, column)) for column in zip(table.header, *table.rows, strict=True)]
    widths = [width if index in table.numeric else min(width, _WRAPPED_WIDTH) for index, width in enumerate(widths)]
    part = [0]
    for index in range(1, len(widths)):
        if len(part) > 1 and sum(widths[column] + _GAP for column in part) + widths[index] > room:
            yield part
            part = [0]
        part.append(index)
    yield part


def markdown(comparison: Comparison) -> str:
    def escaped(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", plain(text))

    lines = []
    for table in main_tables(comparison):
        header, *rows = ([escaped(cell) for cell in row] for row in (table.header, *table.rows))
        rule = ["--:" if index in table.numeric else ":--" for index in range(len(header))]
        lines += [f"### {escaped(table.title)}", "", *(f"| {' | '.join(row)} |" for row in (header, rule, *rows)), ""]
    return "\n".join([*lines, *(f"- {escaped(note)}" for note in comparison.notes), ""])


def latex(comparison: Comparison) -> str:
    """Return tables to put in a paper. The notes and the runs that were left out follow as comments."""
    scores = overview(comparison)
    caption = scores.title + (". The best of each column is in bold" if scores.best else "")
    lines = [r"% Needs \usepackage{booktabs,graphicx}.", *_latex_table(scores, caption, "results")]
    for number, table in enumerate(judgements(comparison), start=1):
        lines += _latex_table(table, table.title, f"differences-{number}")
    remarks = [*comparison.notes, *(f"Left out: {' '.join(row)}" for row in left_out(comparison).rows)]
    return "\n".join([*lines, *(f"% {_as_latex(remark)}" for remark in remarks), ""])


def _as_latex(text: str) -> str:
    return plain(text).translate(_LATEX).replace("--", "-{}-")


def _latex_table(table: Table, caption: str, label: str) -> list[str]:
    def cell(text: str, row: int, column: int) -> str:
        if (row, column) in table.best:
            return rf"\textbf{{\boldmath {_as_latex(text)}}}"
        return re.sub(r"(?<!\w)-(?=\d)", "$-$", _as_latex(text)) if column in table.numeric else _as_latex(text)

    header, *rows = (
        " & ".join(cell(text, row, column) for column, text in enumerate(cells)) + r" \\"
        for row, cells in enumerate([table.header, *table.rows], start=-1)
    )
    columns = "".join("r" if index in table.numeric else "l" for index in range(len(table.header)))
    return [
        *(r"\begin{table}[ht]", r"\centering\small", rf"\caption{{{_as_latex(caption)}.}}", rf"\label{{tab:{label}}}"),
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        *(rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        *(r"\end{tabular}}", r"\end{table}", ""),
    ]


def spreadsheet(comparison: Comparison) -> str:
    header, rows = comparison.table()
    text = io.StringIO()
    cells = ([formula_safe(plain(cell)) if isinstance(cell, str) else cell for cell in row] for row in (header, *rows))
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue()


def json(comparison: Comparison) -> str:
    return to_json(comparison.as_dict(), indent=2) + "\n"


def html(comparison: Comparison) -> str:
    from runner.analysis import report  # matplotlib would double the start of every other use

    return report.html(comparison)


BY_SUFFIX = {".html": html, ".md": markdown, ".tex": latex, ".csv": spreadsheet, ".json": json}
