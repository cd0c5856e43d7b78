"""`python -m runner audit`: doubtful labels, near duplicates and leaks, as a CSV file and a short summary."""

import shlex
from collections import Counter
from pathlib import Path

from runner.commands import out_file
from runner.commands.flags import Flags, add_config_flags, composed_from
from runner.console import excerpt, printable
from runner.errors import require
from runner.launch.audit import Audit, Issue, audit
from runner.runs.spreadsheet import write_rows
from runner.tasks.label_noise import DOUBTFUL

_SHOWN = 3
_MEANINGS = {
    "label": "labels that are more likely wrong than right",
    "conflict": "rows whose near duplicate has another label",
    "leak": "held-out rows with a near duplicate in training",
    "duplicate": "near duplicates of an earlier row",
}


def main(arguments: list[str]) -> int:
    parser = Flags("audit", "List the rows that a person should look at, the worst first.")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the list there, as CSV")
    parser.add_argument("--all", action="store_true", help="list the label of every other training row too")
    add_config_flags(parser)
    flags = parser.read(arguments)
    composed, out = composed_from(flags), flags.out and flags.out.expanduser()
    require(out or not flags.all, "--all adds lines to the file that --out names. Add --out issues.csv.")
    if out:
        require(out.suffix.lower() == ".csv" and not out.is_dir(), f"--out {out}: give the name of a CSV file.")
        out_file.refuse_to_overwrite(out, {Path.cwd(): composed.config})
    with out_file.opened(out) as file:  # before the work, so that a place that cannot be written to costs no wait
        found = audit(composed, flags.all)
        if out:
            write_rows(file, [Issue._fields, *found.issues])
    print(printable("\n".join(_summary(found, out))))
    return 0


def _summary(found: Audit, out: Path | None) -> list[str]:
    issues = [issue for issue in found.issues if issue.issue != "label" or issue.score >= DOUBTFUL]
    counts, lines = Counter(issue.issue for issue in issues), [f"Of {found.rows:,} rows:"]
    for kind, meaning in _MEANINGS.items():
        if kind == "label" and not found.judges_labels:
            lines.append("  The labels were not judged. That is done for classes, several labels and tags.")
            continue
        lines.append(f"  {counts[kind]:,} {meaning}")
        for issue in [issue for issue in issues if issue.issue == kind][:_SHOWN]:
            hint = f"{excerpt(issue.label, 30)}, perhaps {excerpt(issue.suggested, 30)}"
            about = hint if kind == "label" else f"like row {excerpt(issue.twin, 20)}"
            lines.append(f"      row {excerpt(issue.id, 20)} ({about}): {excerpt(issue.text, 60)}")
    for name, share in found.giveaways.items():
        lines.append(
            f"The column '{name}' alone explains {share:.0%} of the target, so it may give it away. If it is not known "
            "when you predict, take it out of the inputs."
        )
    if counts["leak"]:
        lines.append("data.group=near_duplicates keeps twins in one split, unless the splits came with the data.")
    if out and issues:
        exclude = shlex.quote(f"data.exclude={out}")
        lines.append(f"Delete the lines of {out} that are fine. {exclude} then leaves the rest out of training.")
    elif issues:
        lines.append("--out issues.csv lists them all.")
    return lines
