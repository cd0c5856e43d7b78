"""A comparison as the text of a Markdown, LaTeX, CSV or JSON file."""

import csv
import io
import re

from runner.analysis.comparison import Comparison
from runner.analysis.tables import Table, judgements, left_out, main_tables, overview, plain
from runner.runs.folder import to_json
from runner.runs.spreadsheet import formula_safe

# An underscore inside a word has no meaning, and most keys hold one.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # After \\, these would be read as its argument.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"±": r"$\pm$"}
)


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
