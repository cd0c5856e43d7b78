"""`python -m runner predict DIR [FILE]`: predictions as CSV, a chunk of rows at a time."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from runner.commands.flags import Flags, count
from runner.config.arguments import build
from runner.config.build import build_source
from runner.config.compose import with_values
from runner.config.overrides import quote_overrides
from runner.config.saved import find_model, load_predictor, refuse_foreign_code
from runner.console import notice, printable
from runner.data.audio.faults import some_of
from runner.data.audio.new_clips import read_clips, with_full_paths
from runner.data.audio.source import Audio
from runner.data.corpus import ID
from runner.data.sources.new_rows import NewRows
from runner.data.sources.table import Table
from runner.data.split import TEST
from runner.errors import UsageError, require
from runner.runs.atomic import WriteError, replacing
from runner.runs.folder import read_yaml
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
    if flags.out:
        out = Path(flags.out).expanduser()
        require(not out.is_dir() and out.suffix.lower() not in _NOT_CSV, f"--out {out}: give the name of a CSV file.")
        require(
            not any(out.resolve() == Path(each).resolve() for each in paths), "--out would overwrite the input file."
        )
    config = read_yaml(find_model(flags.folder) / "config.yaml")
    overrides = quote_overrides(overrides, sweep=False)
    predictor = load_predictor(flags.folder, flags.trust_code)
    with contextlib.closing(predictor.task.encoding.tokenizer), _output(flags.out) as output:
        if sampling:
            settings = config["samples"]
            temperature = settings["temperature"] if flags.temperature is None else flags.temperature
            samples = predictor.sample(flags.samples, temperature, settings["max_length"], flags.seed or 0)
            if flags.out:
                write_rows(output, [["sample"], *([each] for each in samples)])
            else:
                print(*(printable(each).replace("\n", "\\n") for each in samples), sep="\n")
        elif paths:
            reading = build(NewRows, with_values({}, overrides).get("data", {}), "data")
            columns, data = predictor.task.encoding.columns, config["data"]
            chunks = read_clips(paths, reading, columns, data) if columns.audio else reading.read(paths, columns, data)
            _write(output, predictor, chunks, "id", False)
        else:
            if not flags.trust_code:
                refuse_foreign_code(config, ("data",))
            _predict_test_file(output, predictor, with_values(config, overrides))
    return 0


def _predict_test_file(output: TextIO, predictor: Any, config: dict[str, Any]) -> None:
    """In the shape of a Kaggle submission: the file's own names for the id and the target."""
    source = build_source(config)
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(source, Table) and (files := source.files(Path(scratch))[1].get(TEST)):
            reading = NewRows(**vars(source.read_options()))
            columns = predictor.task.encoding.columns
            chunks = reading.read_files(files, columns, config["data"])
            if isinstance(source, Audio):
                chunks = (with_full_paths(rows, columns, source.folders) for rows in chunks)
            _write(output, predictor, chunks, reading.id_name(files[0], config["data"]) or "id", True)
            return
    corpus = source.open()
    require(len(corpus.test), "This data has no test rows. Give a FILE to predict.")
    notice("The data has no test file, so these are the rows that the run held out for testing.")
    _write(output, predictor, iter([corpus.test]), corpus.id_name or "id", True)


def _write(output: TextIO, predictor: Any, chunks: Iterator[pa.Table], id_name: str, named_target: bool) -> None:
    written, unread = 0, []
    for rows in chunks:
        header, values = predictor.task.table(scored := predictor.score(rows))
        unread += predictor.task.unanswered(scored, rows)
        if not written:
            target = predictor.task.encoding.columns.target
            write_rows(output, [[id_name, *(target if named_target and header == ["prediction"] else header)]])
        write_rows(output, ([each, *row] for each, row in zip(rows[ID].to_pylist(), values, strict=True)))
        written += len(rows)
    require(written, "The file has no rows to predict.")
    require(len(unread) < written, f"No clip could be read: {some_of(unread)}. Check the files, and data.clips.")
    if unread:
        notice(f"Left blank, being missing, empty or corrupt: {some_of(unread)}")
    notice(f"Predicted {written - len(unread):,} rows.")


@contextlib.contextmanager
def _output(path: str | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    try:
        with replacing(Path(path).expanduser()) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            yield file
    except WriteError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot write --out {path}: {error.strerror}.") from None
