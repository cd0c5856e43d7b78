"""Compare finished runs over their seeds and folds: what differs, by how much, and whether it is more than noise."""

import os
from pathlib import Path

from runner.analysis import render
from runner.analysis.comparison import compare
from runner.commands.flags import Flags
from runner.commands.out_file import refuse_to_overwrite
from runner.console import notice
from runner.errors import UsageError
from runner.runs.atomic import write_text
from runner.runs.folder import SEARCH_FILE, RunFolder, read_versioned


def _baseline_of_a_search(folders: list[Path]) -> list[str]:
    """Return the starting config that a search's finalists were confirmed against, if that is the one folder."""
    file = folders[0].expanduser() / SEARCH_FILE
    confirmed = read_versioned(file).get("confirmed") if len(folders) == 1 and os.path.isfile(file) else None
    return confirmed["baseline"] if confirmed else []


def main(arguments: list[str]) -> int:
    parser = Flags("compare", __doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run, a sweep, or a folder of these")
    parser.add_argument(
        "--baseline", action="append", default=[], metavar="KEY=VALUE", help="what to compare with; repeat to narrow it"
    )
    parser.add_argument(
        "--metric",
        action="append",
        metavar="KEY",
        help="a key of results.json (default: the monitored score); repeatable",
    )
    parser.add_argument("--rows", action="store_true", help="judge on the test rows and the seeds together")
    parser.add_argument("--margin", type=float, metavar="X", help="add the verdict 'the same within X'")
    parser.add_argument("--json", action="store_true", help="print JSON, unrounded, instead of tables")
    parser.add_argument(
        "--out",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help=f"also write {', '.join(render.BY_SUFFIX)}",
    )
    options = parser.read(arguments)
    for file in options.out:
        if file.suffix.lower() not in render.BY_SUFFIX or file.expanduser().is_dir():
            raise UsageError(f"--out {file}: name a file that ends in one of {', '.join(render.BY_SUFFIX)}.")
    if options.margin is not None and not 0 < options.margin < float("inf"):
        raise UsageError("--margin is the largest difference that does not matter. Give a number above 0.")
    for folder in options.folders:
        if "=" in str(folder) and not folder.expanduser().exists():
            raise UsageError(f"{folder} is not a folder. If it is a baseline, write: --baseline {folder}")

    baseline = options.baseline or _baseline_of_a_search(options.folders)
    comparison = compare(options.folders, baseline, options.metric, options.rows, options.margin)
    runs = [run.path for run in comparison.runs]
    runs += [Path(run.path) for run in comparison.left_out if RunFolder(run.path).exists()]
    for file in options.out:
        refuse_to_overwrite(file.expanduser(), {run: RunFolder(run).config() for run in runs})
    for file in options.out:
        text = render.BY_SUFFIX[file.suffix.lower()](comparison)
        try:
            write_text(file.expanduser(), text)
        except OSError as error:
            raise UsageError(f"Cannot write {file}: {error.strerror}. Give another --out.") from None
        notice(f"Wrote {file}")
    if options.json:
        print(render.json(comparison), end="")
    else:
        render.show(comparison)
    return 0
