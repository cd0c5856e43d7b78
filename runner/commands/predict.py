"""`python -m runner predict DIR [FILE]`: predictions as CSV, a chunk of rows at a time."""

import contextlib
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from runner.commands.flags import Flags, count
from runner.config.arguments import build
from runner.config.build import build_source
from runner.config.compose import compose, with_values
from runner.config.overrides import quote_overrides
from runner.config.saved import find_model, load_predictor, read_saved, refuse_foreign_code
from runner.console import notice, printable
from runner.data.audio.faults import some_of
from runner.data.audio.new_clips import read_clips
from runner.data.corpus import ID
from runner.data.files import find_files
from runner.data.sources.new_rows import NewRows
from runner.data.sources.table import Table
from runner.data.split import TEST
from runner.errors import UsageError, require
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
    if flags.out:
        out = Path(flags.out).expanduser()
        require(not out.is_dir() and out.suffix.lower() not in _NOT_CSV, f"--out {out}: give the name of a CSV file.")
    config, facts = read_saved(find_model(flags.folder))
    given = with_values({}, quote_overrides(overrides, sweep=False)).get("data", {})
    if not paths and not sampling:
        config["data"] |= {"path": given.pop("path"), "origin": None} if "path" in given else {}
        config["cache_dir"] = compose([]).config["cache_dir"]  # this user's, and not the one that the model names
    reading = build(NewRows, given, "data")
    _refuse_to_overwrite(flags.out, paths or [config["data"].get("path")])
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
            columns, data = predictor.task.encoding.columns, config["data"]
            chunks = read_clips(paths, reading, columns, data) if columns.audio else reading.read(paths, columns, data)
            _write(output, predictor, chunks, "id", False)
        else:
            if not flags.trust_code:
                refuse_foreign_code(config, ("data",))
            _predict_test_file(output, predictor, config, given, facts["data/digest"])
    return 0


def _refuse_to_overwrite(out: str | None, paths: list[Any]) -> None:
    if not out or not (target := Path(out).expanduser()).is_file():
        return
    inputs = [Path(each) for each in paths if each and Path(each).is_file()]
    for path in filter(None, paths):
        with contextlib.suppress(UsageError):  # a hub id, clips, or data that has gone
            inputs += [file.path for file in find_files(path)]
    require(not any(map(target.samefile, inputs)), f"--out {out} would overwrite a file of the data. Name another.")


def _predict_test_file(
    output: TextIO, predictor: Any, config: dict[str, Any], given: dict[str, Any], digest: str
) -> None:
    """In the shape of a Kaggle submission: the file's own names for the id and the target."""
    source = build_source(config)
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(source, Table) and (files := source.files(Path(scratch))[1].get(TEST)):
            notice(f"Predicting {', '.join(map(str, files[:3]))}")
            reading = build(NewRows, vars(source.read_options()) | given, "data")
            columns = predictor.task.encoding.columns
            chunks = reading.read_files(files, columns, config["data"])
            chunks = (source.for_predicting(rows, columns) for rows in chunks)
            _write(output, predictor, chunks, reading.id_name(files[0], config["data"]) or "id", True)
            return
    for key in given:
        raise UsageError(f"data.{key} cannot apply: the data has no test file. Give a FILE to predict.")
    corpus = source.open()
    require(corpus.digest == digest, "The data has changed since the run, so its test rows are lost. Give a FILE.")
    require(len(corpus.test), "This data has no test rows. Give a FILE to predict.")
    notice("The data has no test file, so these are the rows that the run held out for testing.")
    _write(output, predictor, iter([corpus.test]), corpus.id_name or "id", True)


def _write(output: TextIO, predictor: Any, chunks: Iterator[pa.Table], id_name: str, named_target: bool) -> None:
    written, unread, odd = 0, [], Counter[str]()
    for rows in chunks:
        header, values = predictor.task.table(scored := predictor.score(rows))
        odd.update(predictor.task.encoding.unfamiliar(rows))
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
    for what, rows_like_that in (+odd).items():
        notice(f"{what}: {rows_like_that:,} of {written:,} rows.")
    notice(f"Rows predicted: {written - len(unread):,}.")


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
