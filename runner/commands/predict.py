"""`python -m runner predict DIR [FILE]`: predictions as CSV, a chunk of rows at a time."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from runner.commands.flags import Flags, count
from runner.config.overrides import quote_overrides
from runner.config.saved import SavedModel, load_predictor
from runner.console import printable
from runner.errors import UsageError, require
from runner.launch.predict import PredictionInput
from runner.runs.atomic import WriteError, replacing
from runner.runs.spreadsheet import write_rows

_NOT_CSV = (".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".xls", ".gz", ".zip")


def main(arguments: list[str]) -> int:
    parser = Flags("predict", "Predict with a trained model. With no FILE, predict the data set's test file.")
    parser.add_argument("folder", metavar="DIR", help="a run's folder, or its model/")
    parser.add_argument(
        "rest", nargs="*", metavar="FILE", help="a table or clips; then how to read it: data.text=NAME ..."
    )
    parser.add_argument("--out", metavar="FILE", help="write CSV there, and not to standard output")
    parser.add_argument("--samples", type=count, metavar="N", help="have a language model write N texts")
    parser.add_argument("--seed", type=count, help="for --samples (default 0)")
    parser.add_argument("--temperature", type=float, help="for --samples (default: the run's)")
    parser.add_argument("--trust-code", action="store_true", help="allow a model that needs code from outside runner")
    flags = parser.read(arguments)
    overrides = [each for each in flags.rest if each.startswith("data.") and "=" in each]
    paths = [each for each in flags.rest if each not in overrides]
    sampling = flags.samples is not None
    require(not sampling or not flags.rest, "--samples writes from nothing, and takes no file.")
    require(
        sampling or (flags.seed is None and flags.temperature is None), "--seed and --temperature go with --samples."
    )
    saved = SavedModel.read(flags.folder)
    data = PredictionInput(saved, paths, quote_overrides(overrides, sweep=False))
    if flags.out:
        out = Path(flags.out).expanduser()
        require(not out.is_dir() and out.suffix.lower() not in _NOT_CSV, f"--out {out}: give the name of a CSV file.")
        require(not data.includes(out), f"--out {flags.out} would overwrite a file of the data. Name another.")
    predictor = load_predictor(saved, flags.trust_code)
    with contextlib.closing(predictor.task.encoding.tokenizer), _output(flags.out) as output:
        if not sampling:
            write_rows(output, data.predict(predictor, flags.trust_code))
            return 0
        settings = saved.config["samples"]
        temperature = settings["temperature"] if flags.temperature is None else flags.temperature
        samples = predictor.sample(flags.samples, temperature, settings["max_length"], flags.seed or 0)
        if flags.out:
            write_rows(output, [["sample"], *([sample] for sample in samples)])
        else:
            print(*(printable(sample).replace("\n", "\\n") for sample in samples), sep="\n")
    return 0


@contextlib.contextmanager
def _output(path: str | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    target = Path(path).expanduser()
    is_device = target.exists() and not target.is_file()  # or a pipe: it is written to, and not replaced
    try:
        with (
            contextlib.nullcontext(target) if is_device else replacing(target.resolve()) as draft,
            draft.open("w", newline="", encoding="utf-8") as file,
        ):
            yield file
    except WriteError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot write --out {path}: {error.strerror}.") from None
