"""`python -m runner predict DIR... [FILE]`: predictions as CSV, a chunk of rows at a time."""

import glob
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TextIO

from runner.commands import out_file
from runner.commands.flags import Flags, add_model_flags, count
from runner.config.overrides import quote_overrides
from runner.console import notice, printable
from runner.errors import require
from runner.inference.average import find_models, holds_models, mean_predictions
from runner.inference.predict import Request
from runner.inference.submission import Submission
from runner.runs.spreadsheet import write_rows
from runner.training.process import keep_freed_memory

_MOST_SAMPLES = 1_000_000
_NOT_CSV = (".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".xls", ".gz", ".zip")
_DECODING = ("temperature", "top_p", "beams", "max_length", "seed")


def main(arguments: list[str]) -> int:
    parser = Flags("predict", "Predict with a trained model. With no FILE, predict the data set's test file.")
    parser.add_argument("folder", metavar="DIR", help="a run's folder or its model/; several, or a sweep: their mean")
    parser.add_argument(
        "rest",
        nargs="*",
        metavar="FILE",
        help="a table or clips; then how to read it: data.text=NAME, padding.truncate=tail ...",
    )
    parser.add_argument("--out", metavar="FILE", help="write CSV there, and not to standard output")
    parser.add_argument("--raw", action="store_true", help="put no apostrophe before cells that look like formulas")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--labels", action="store_true", help="give each row's label, and no probabilities")
    forms.add_argument("--top-k", type=count, metavar="K", help="give the K likeliest labels, with their probabilities")
    forms.add_argument("--probabilities", action="store_true", help="give these, whatever --submission shows")
    parser.add_argument("--submission", metavar="SAMPLE", help="follow the columns and rows of a sample_submission.csv")
    parser.add_argument("--samples", type=count, metavar="N", help="have a language model write N texts")
    parser.add_argument("--prompt", metavar="TEXT", help="print the answer to TEXT, or a language model's next words")
    parser.add_argument("--seed", type=count, help="for sampling (default 0)")
    parser.add_argument("--temperature", type=float, help="sample (default: none, but the run's for --samples)")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P")
    parser.add_argument("--beams", type=count, metavar="N", help="in place of the run's generate.beams")
    parser.add_argument("--max-length", type=count, metavar="N", help="in place of the run's generate.max_length")
    add_model_flags(parser)
    flags = parser.read(arguments)
    keep_freed_memory()
    overrides = [word for word in flags.rest if word.startswith(("data.", "padding.")) and "=" in word]
    paths = [word for word in flags.rest if word not in overrides]
    for word in paths:
        is_key = re.match(r"[a-z_.]+=", word) and not glob.glob(word) and not Path(word).exists()
        require(not is_key, f"predict takes files, and then data.* and padding.* keys. Remove {word}.")
    more_folders = list(takewhile(holds_models, paths))
    paths = paths[len(more_folders) :]
    sampling = flags.samples is not None
    require(not sampling or not flags.rest, "--samples writes from nothing, and takes no file.")
    require(flags.prompt is None or not (flags.rest or sampling), "--prompt takes no file and no --samples.")
    decoding = {name: getattr(flags, name) for name in _DECODING if getattr(flags, name) is not None}
    require(
        not sampling or decoding.keys() <= {"seed", "temperature"},
        "--samples goes with --seed and --temperature only. For the other flags, use --prompt ''.",
    )
    require((flags.samples or 0) <= _MOST_SAMPLES, f"--samples is over the limit of {_MOST_SAMPLES:,}. Lower it.")
    form = "labels" if flags.labels else "probabilities" if flags.probabilities else None
    asked = f"--{form}" if form else "--top-k" if flags.top_k is not None else None
    submission = Submission(flags.submission, form, flags.top_k) if flags.submission else None
    models = find_models([flags.folder, *more_folders])
    request = Request(
        paths=paths,
        overrides=quote_overrides(overrides, sweep=False),
        id_name=submission.id_name if submission else None,
        decoding=decoding,
        labels_for=asked,
        top_k=flags.top_k,
        trust_code=flags.trust_code,
        device=flags.device,
    )
    out = Path(flags.out).expanduser() if flags.out else None
    if out:
        require(not out.is_dir() and out.suffix.lower() not in _NOT_CSV, f"--out {out}: give the name of a CSV file.")
        inputs = request.inputs + ([flags.submission] if submission else [])
        out_file.refuse_to_overwrite(out, {saved.folder: saved.config for saved in models}, inputs)
    if sampling or flags.prompt is not None:
        require(len(models) == 1, "--samples and --prompt take one model. Name one run.")
        require(not asked and not submission, f"{asked or '--submission'} does not go with --samples or --prompt.")
        with out_file.opened(out) as output:
            texts = request.samples(models[0], flags.samples) if sampling else [request.answer(models[0], flags.prompt)]
            if out:
                _write_table(output, [["sample" if sampling else "prediction"], *([text] for text in texts)], flags.raw)
            else:
                for text in map(printable, texts):
                    print(text.replace("\n", "\\n") if sampling else text)
        return 0
    with out_file.opened(out) as output, mean_predictions(models, request) as predictions:
        if submission:
            rows = submission.filled(predictions)
        elif flags.top_k:
            rows = predictions.top(flags.top_k)
        else:
            rows = predictions.as_labels() if flags.labels else predictions.rows
        _write_table(output, rows, raw=flags.raw or submission is not None)
    return 0


def _write_table(output: TextIO, rows: Iterable[Sequence[object]], raw: bool) -> None:
    if output.isatty():
        rows = ([printable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    if changed := write_rows(output, rows, raw):
        notice(
            f"Cells that got a leading apostrophe, since a spreadsheet would run them as formulas: {changed:,}. "
            "For a file that a program will read, such as a submission, add --raw."
        )
