"""A folder that predicts with onnxruntime alone. It is kept only if its own predict.py gives the run's answers."""

import dataclasses
import importlib.metadata
import inspect
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from runner.console import excerpt, muted, notice
from runner.data.corpus import Corpus
from runner.errors import RunError, UsageError, require
from runner.inference.export import standalone
from runner.inference.export.folder import drafted
from runner.inference.export.graph import GraphModel, quantize, sequence_names, write_graph
from runner.inference.load import SavedModel
from runner.inference.predict import own_source
from runner.models.ngrams import CountsHead, NgramEmbedding
from runner.models.precision import FLOAT32
from runner.models.pretrained.base import pretrained_parts
from runner.tasks.predictor import Predictor

_TOLERANCE = 1e-4  # as a share of the largest output, where that is above 1
_MOST_LOST = 0.01  # of the validation score, by int8; as a share of it, where it is above 1
_ROWS_CHECKED, _ROWS_SCORED = 64, 10_000
_LONGEST = 1200  # words of the long text that is checked
_TEXTS = (
    "A short text, with Names like Oslo and 3.5 numbers.",
    "",
    " \t\n",
    "Привет, мир! 你好，世界。 مرحبا بالعالم สวัสดีครับ नमस्ते 🙂",
    "İSTANBUL Straße cafe\u0301\r\nnext\u00a0line <s> [SEP] \u200b",
)
_OUR_IMPORT = re.compile(r"from (runner[\w.]*) import (\w+)")


def write(saved: SavedModel, predictor: Predictor, out: Path, int8: bool, trust_code: bool) -> float:
    """Return the largest difference between the answers of the export and of the trained model."""
    require(
        predictor.padding.mask,
        "This model cannot be exported: with padding.mask=false, its answers depend on the padding.",
    )
    predictor.precision = FLOAT32
    predictor.model.float()
    with drafted(out) as draft:
        settings = _settings(predictor, draft)
        corpus = _corpus(saved, trust_code, int8)
        inputs = _checked_inputs(predictor, corpus)
        with muted():
            expected = predictor.predict(inputs)
        first = expected[0]
        settings["header"] = list(first) if isinstance(first, dict) else ["prediction"]
        settings["is_one_list"] = isinstance(first, list)
        (draft / standalone.SETTINGS).write_text(json.dumps(settings, indent=1))
        _copy_with_imports(standalone, draft / "predict.py", draft / "support")
        _write_requirements(settings, draft)
        for part in pretrained_parts(predictor.model):
            part.merge_adapter()
        write_graph(predictor, standalone.Inputs(draft, settings)(inputs[0])[0], draft / standalone.GRAPH)
        difference, largest = _difference(_answers(draft, inputs), expected)
        if not difference <= _TOLERANCE * max(1.0, largest):
            by = f"by {difference:.2g}" if np.isfinite(difference) else "in more than their numbers"
            raise RunError(f"Nothing was exported: the answers of predict.py differ from the trained model's {by}.")
        if int8 and corpus:
            quantize(draft / standalone.GRAPH)
            _check_score(predictor, draft, _spaced(corpus.val, _ROWS_SCORED))
            difference, _ = _difference(_answers(draft, inputs), expected, numbers_only=True)
    return difference


def _settings(predictor: Predictor, folder: Path) -> dict[str, Any]:
    """Ask the task, the fields and the tokenizer what predict.py has to know. Each refuses if it cannot be exported."""
    task, padding, encoding = predictor.task, predictor.padding, predictor.task.encoding
    settings, fields = task.export_settings(), []
    limits = [padding.longest_whole] if encoding.target.labels_words else padding.limits.tolist()
    sequences = zip(sequence_names(task).values(), limits, strict=False)
    for field in encoding.inputs:
        fields.append({"columns": field.columns, **field.export_settings()})
        if field.sequences():
            fields[-1]["name"], fields[-1]["limit"] = next(sequences)
    layers = list(predictor.model.modules())
    step_rows = [len(layer.weight) for layer in layers if isinstance(layer, NgramEmbedding)]
    text_rows = sum(layer.rows for layer in layers if isinstance(layer, CountsHead))
    decisions = task.decisions()
    return settings | {
        "columns": list(encoding.columns.inputs),
        "decisions": decisions and dataclasses.asdict(decisions) | {"thresholds": decisions.thresholds.tolist()},
        "truncate": padding.truncate,
        "tokenizer": encoding.tokenizer.export(folder) if encoding.uses_tokenizer else None,
        "pad_id": encoding.tokenizer.pad_id,
        "ngram_rows": [step_rows[0], text_rows] if step_rows and encoding.uses_tokenizer else None,
        "fields": fields,
    }


def _corpus(saved: SavedModel, trust_code: bool, int8: bool) -> Corpus | None:
    """Return the run's data. Only int8 cannot do without it."""
    try:
        with muted():
            corpus = own_source(saved, saved.config["data"], trust_code).open()
        require(corpus.digest == saved.facts["data/digest"], "It has changed since the run.")
    except (UsageError, RunError) as error:
        problem = f"The run's data cannot be read: {error} If it has moved, add data.path=NEW."
        require(not int8, f"--int8 is checked on the validation rows. {problem}")
        notice(f"Warning: the export is checked on made-up rows only. {problem}")
        return None
    require(not int8 or len(corpus.val), "--int8 is checked on the validation rows, and this run has none. Remove it.")
    return corpus


def _spaced(rows: pa.Table, most: int) -> pa.Table:
    return rows.take(np.linspace(0, len(rows) - 1, most).astype(int)) if len(rows) > most else rows


def _checked_inputs(predictor: Predictor, corpus: Corpus | None) -> list[dict[str, Any]]:
    """Return rows with awkward texts and no other cells, and then held-out rows."""
    columns = predictor.task.encoding.columns
    splits = (corpus.val, corpus.test) if corpus else ()
    rows = [
        row
        for split in splits
        if len(split)
        for row in _spaced(split, _ROWS_CHECKED).select(columns.inputs).to_pylist()
    ]
    cells = [row[name] for row in rows for name in columns.text]
    words = [word for cell in cells for word in (cell.split() if isinstance(cell, str) else cell)] or _TEXTS[0].split()
    long = " ".join((words * (1 + _LONGEST // len(words)))[:_LONGEST])
    texts, blank = [*_TEXTS, long], dict.fromkeys(columns.inputs)
    made_up = [blank | dict.fromkeys(columns.text, text) for text in texts]
    made_up += [made_up[0] | {name: long} for name in columns.text if len(columns.text) > 1]
    return made_up + rows


def _copy_with_imports(module: Any, file: Path, support: Path) -> None:
    """Copy a module, and into the package `support` each of ours that it imports."""
    support.mkdir(exist_ok=True)
    (support / "__init__.py").touch()
    file.touch()

    def copy(match: re.Match[str]) -> str:
        imported = importlib.import_module(match[1])
        is_package = hasattr(imported, "__path__")
        imported = importlib.import_module(f"{match[1]}.{match[2]}") if is_package else imported
        name = imported.__name__.rpartition(".")[2]
        if not (support / f"{name}.py").exists():
            _copy_with_imports(imported, support / f"{name}.py", support)
        return f"from {support.name}{'' if is_package else f'.{name}'} import {match[2]}"

    file.write_text(_OUR_IMPORT.sub(copy, inspect.getsource(module)), encoding="utf-8")


def _write_requirements(settings: dict[str, Any], folder: Path) -> None:
    """Name the versions with which the folder was checked."""
    needed = {
        **dict.fromkeys(("numpy", "onnxruntime", "pyarrow"), True),
        "scipy": settings["ngram_rows"],
        "tokenizers": (folder / "tokenizer.json").exists() or "tagging" in settings,
    }
    lines = [f"{name}=={importlib.metadata.version(name)}\n" for name, is_needed in needed.items() if is_needed]
    (folder / "requirements.txt").write_text("".join(lines))


def _answers(folder: Path, inputs: list[dict[str, Any]]) -> list[Any]:
    lines = "".join(json.dumps(row) + "\n" for row in inputs)
    command = [sys.executable, "-B", str(folder / "predict.py")]
    done = subprocess.run(command, input=lines, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        raise RunError(f"Nothing was exported, since its predict.py failed: {excerpt(last, 400)}")
    return [json.loads(line) for line in done.stdout.splitlines()]


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*path, key))
    else:
        yield path, value


def _difference(found: list[Any], expected: list[Any], numbers_only: bool = False) -> tuple[float, float]:
    """Return the largest gap between two numbers, or infinity if anything else differs, and the largest number."""
    ours, theirs = dict(_leaves(found)), dict(_leaves(expected))
    numbers = [path for path, value in theirs.items() if isinstance(value, float) and path in ours]
    pairs = np.array([(ours.pop(path), theirs.pop(path)) for path in numbers], float).reshape(-1, 2)
    gap = np.abs(pairs[:, 0] - pairs[:, 1]).max(initial=0) if numbers_only or ours == theirs else np.inf
    return float(gap), float(np.abs(pairs[:, 1]).max(initial=0))


def _check_score(predictor: Predictor, folder: Path, rows: pa.Table) -> None:
    """Report what int8 does to the task's main metric, and refuse too great a loss."""
    task, name = predictor.task, predictor.task.monitor
    quantized = dataclasses.replace(predictor, model=GraphModel(folder, task))
    with muted():
        reports = [each.test(rows) for each in (predictor, quantized)]
    name = "loss" if reports[0].get(f"test/{name}") is None else name  # an AUC, where the rows are of one class
    before, after = (report[f"test/{name}"] for report in reports)
    change = f"val/{name} from {before:.4f} to {after:.4f} ({after - before:+.4f}) on {len(rows):,} rows"
    lost = before - after if task.all_directions[name] == "max" else after - before
    most = _MOST_LOST * max(1.0, abs(before))
    require(
        round(lost, 9) <= most,
        f"Nothing was exported: --int8 changes {change}, and may lose {most:.2g} at most. Export without --int8.",
    )
    notice(f"--int8 changes {change}.")
