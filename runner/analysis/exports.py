"""A comparison as the text of a Markdown, LaTeX, CSV or JSON file."""

import csv
import io
import re

from runner.analysis.comparison import Comparison
from runner.analysis.tables import main_tables, plain
from runner.runs.folder import to_json
from runner.runs.spreadsheet import as_text

# An underscore inside a word has no meaning, and most keys hold one.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # After \\, these would be read as its argument.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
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
    def escaped(text: str) -> str:
        return plain(text).translate(_LATEX).replace("--", "-{}-")

    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for table in main_tables(comparison):
        header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in (table.header, *table.rows))
        columns = "".join("r" if index in table.numeric else "l" for index in range(len(table.header)))
        lines += [r"\begin{table}[ht]", r"\centering\small", rf"\caption{{{escaped(table.title)}}}"]
        lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        lines += [r"\end{tabular}}", r"\end{table}", ""]
    return "\n".join([*lines, *(f"{escaped(note)}\n" for note in comparison.notes)])


def spreadsheet(comparison: Comparison) -> str:
    header, rows = comparison.table()
    text = io.StringIO()
    cells = ([as_text(plain(cell)) if isinstance(cell, str) else cell for cell in row] for row in (header, *rows))
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue()


def json(comparison: Comparison) -> str:
    return to_json(comparison.as_dict(), indent=2) + "\n"
