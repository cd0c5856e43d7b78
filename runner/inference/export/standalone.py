"""Predict with the model in this folder: `python predict.py < rows.jsonl`, or `Model().predict(["a text"])`.

Each line that is read holds a JSON value: a text, or an object of columns. Each line that is printed holds its answer.
"""
# An export has this file as predict.py, and a copy of each module that it imports, so those must do without torch.
# What only some models need is imported late, which shortens the start and the requirements of the others.

import argparse
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.files.strings import as_text, one_spelling, tidy_names, without_surrogates
from runner.data.tokenizers import cutting
from runner.errors import UsageError, require
from runner.tasks.decisions import Decisions, checked_decisions

SETTINGS, GRAPH = "settings.json", "model.onnx"
Arrays = dict[str, np.ndarray]


class Tokenizer:
    """The run's tokenizer, from the files that it wrote."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.settings, self.backend = settings, None
        if "cut" in settings:
            self.tokens = json.loads((folder / "vocabulary.json").read_bytes())[settings["first_id"] :]
            self.numbers = {token: number for number, token in enumerate(self.tokens, settings["first_id"])}
        else:
            import tokenizers

            self.backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    def __call__(self, texts: list[str]) -> list[list[int]]:
        settings = self.settings
        if self.backend is not None:
            encoded = (self.backend.encode(text, add_special_tokens=False) for text in texts)
            return [[number + settings["first_id"] for number in each.ids] for each in encoded]
        array = pa.array(texts, pa.large_string())
        array = cutting.normalized(array) if settings["compose_accents"] else array
        array = pc.utf8_lower(array) if settings["lowercase"] else array
        name, *arguments = settings["cut"]
        tokens, lengths = getattr(cutting, name)(*arguments, array)
        if settings.get("spells_out"):
            tokens, lengths = cutting.spelled_out(tokens, lengths, self._knows)
        ids = [self.numbers.get(token, settings["unknown_id"]) for token in tokens.to_pylist()]
        return [ids[end - length : end] for length, end in zip(lengths, lengths.cumsum(), strict=True)]

    def _knows(self, tokens: pa.Array) -> np.ndarray:
        return np.array([token in self.numbers for token in tokens.to_pylist()], bool)


class Inputs:
    """Turns a row into the graph's inputs. Each field names the method that reads it."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.settings, self.truncate = settings, settings["truncate"]
        if settings["tokenizer"]:
            self.tokenize, self.pad_id = Tokenizer(folder, settings["tokenizer"]), settings["pad_id"]
        if settings["ngram_rows"]:
            from runner.data.tokenizers.ngrams import Ngrams

            stored = folder / "ngrams.npy"
            spellings = [" "] * settings["tokenizer"]["first_id"] + self.tokenize.tokens
            self.ngrams = Ngrams(spellings, self.pad_id, np.load(stored) if stored.exists() else None)

    def cells(self, row: Any) -> Mapping[str, Any]:
        columns = self.settings["columns"]
        if not isinstance(row, Mapping):
            require(len(columns) == 1, f"This model reads {', '.join(columns)}. Give an object with those keys.")
            return {columns[0]: row}
        for name in columns:
            require(name in row, f"The row has no '{name}'. Give null where it is missing.")
        return row

    def __call__(self, row: Any) -> list[Arrays]:
        """Return the inputs of each pass. Only a tagger's long sentence takes more than one."""
        cells, passes = self.cells(row), [Arrays()]
        for field in self.settings["fields"]:
            own = list(getattr(self, f"_{field['read']}")(field, *(cells[name] for name in field["columns"])))
            passes = [arrays | more for arrays in passes for more in own]
        return passes

    def sequence(self, name: str, ids: Any, **extras: Any) -> Arrays:
        """Return one text's arrays. An empty one gets a step of padding."""
        arrays = {"input_ids": ids, "attention_mask": [1] * len(ids), **extras}
        if not len(ids):
            arrays = dict.fromkeys(arrays, (0,)) | {"input_ids": [self.pad_id]}
        arrays = {key: np.array([values], np.int64) for key, values in arrays.items()}
        if rows := self.settings["ngram_rows"]:
            from runner.data.tokenizers.ngrams import bags

            for kind, matrix in self.ngrams.matrices(arrays["input_ids"], *rows).items():
                for key, array in bags(f"ngrams_{kind}", matrix).items():
                    arrays[key] = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return {f"{name}.{key}": array for key, array in arrays.items()}

    def _shortened(self, ids: list[int], kept: int, before: int = 0, after: int = 0) -> list[int]:
        """Keep so many tokens, among which are the special ones at either end."""
        from_head = {"head": kept - after, "tail": before, "both": (kept + 1) // 2}[self.truncate]
        return ids if len(ids) <= kept else ids[:from_head] + ids[len(ids) - kept + from_head :]

    def _text(self, field: dict[str, Any], cell: Any) -> Iterator[Arrays]:
        (before, after), (ids,) = field["frame"], self.tokenize([field.get("prompt", "") + _as_text(cell)])
        yield self.sequence(
            field["name"], self._shortened(before + ids + after, field["limit"], len(before), len(after))
        )

    def _pair(self, field: dict[str, Any], *cells: Any) -> Iterator[Arrays]:
        before, between, after, types = (field[key] for key in ("before", "between", "after", "types"))
        first, second = self.tokenize([_as_text(cell) for cell in cells])
        room = field["limit"] - len(before + between + after)
        shorter = min(len(first), len(second), room // 2)
        first_kept = shorter if len(first) <= len(second) else room - shorter
        first, second = self._shortened(first, first_kept), self._shortened(second, room - first_kept)
        counts = [*[1] * len(before), len(first), *[1] * len(between), len(second), *[1] * len(after)]
        extras = {"token_type_ids": np.repeat(types, counts)} if types else {}
        yield self.sequence(field["name"], before + first + between + second + after, **extras)

    def _words(self, field: dict[str, Any], cell: Any) -> Iterator[Arrays]:
        from runner.data.words import split_sentence, words_and_offsets

        (before, after), words = field["frame"], words_and_offsets(_as_sentence(cell))[1]
        pieces = [ids or [field["stand_in"]] for ids in self.tokenize([field["space"] + word for word in words])]
        ids, starts = list(chain(*pieces)), [place == 0 for piece in pieces for place in range(len(piece))]
        for part in split_sentence(np.array(starts), field["limit"] - len(before + after)) or [slice(0)]:
            marks = [False] * len(before) + starts[part] + [False] * len(after)
            yield self.sequence(field["name"], before + ids[part] + after, word_starts=marks)

    def _categories(self, field: dict[str, Any], *cells: Any) -> Iterator[Arrays]:
        if "numbers" not in field:
            field["numbers"] = [{value: n for n, value in enumerate(known, 1)} for known in field["values"]]
        names = one_spelling(tidy_names(pa.array(map(_as_text, cells), pa.large_string()))).to_pylist()
        ids = [numbers.get(name, 0) for numbers, name in zip(field["numbers"], names, strict=True)]
        yield {"categorical": np.array([ids], np.int64)}

    def _numbers(self, field: dict[str, Any], *cells: Any) -> Iterator[Arrays]:
        features: list[float] = []
        for name, cell, (marks, ranks) in zip(field["columns"], cells, field["knots"], strict=True):
            try:
                value = np.nan if cell is None else float(cell)
            except (TypeError, ValueError):
                raise UsageError(f"'{name}' is not a number. Give null where it is missing.") from None
            features += [0, 1] if np.isnan(value) else [(np.interp(value, marks, ranks) - 0.5) * 12**0.5, 0]
        yield {"numeric": np.array([features], np.float32)}


class Model:
    """Rows are run one at a time, so an answer never depends on the rows beside it."""

    def __init__(self, folder: Path | str = Path(__file__).parent, threads: int = 1) -> None:
        self.settings = settings = json.loads((Path(folder) / SETTINGS).read_bytes())
        self.inputs = Inputs(Path(folder), settings)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(str(Path(folder) / GRAPH), options, ["CPUExecutionProvider"])
        self._names = [each.name for each in self.session.get_inputs()]
        self.decisions = None
        if stored := settings["decisions"]:
            self.decisions = Decisions(**stored | {"thresholds": np.array(stored["thresholds"])})
        if tagging := settings.get("tagging"):
            from runner.tasks.tagging.spans import Decoder

            self._decode = Decoder(tagging["labels"], tagging["rules"])

    def predict(self, inputs: Iterable[Any], labels: bool = False, top_k: int | None = None) -> list[Any]:
        """Answer each text or dict. With `labels`, a classifier gives its label, or None where it is not sure enough.

        With `top_k`, it gives only so many of the likeliest.
        """
        require(not isinstance(inputs, str | Mapping), "predict takes a list. Put a single input in one.")
        if not labels and top_k is None:
            return [self._answer(row) for row in inputs]
        require(not labels or top_k is None, "Ask for either the labels or the top k, and not both.")
        decisions = checked_decisions(self.decisions, "--labels" if labels else "--top-k", top_k)
        by_row = (list(self._answer(row).values()) for row in inputs)
        return [decisions.top(row, top_k) if top_k else decisions.label(row) for row in by_row]

    def run(self, arrays: Arrays, output: str = "predictions") -> np.ndarray:
        return self.session.run([output], {name: arrays[name] for name in self._names})[0][0]

    def _answer(self, row: Any) -> Any:
        header, passes = self.settings["header"], self.inputs(row)
        if tagging := self.settings.get("tagging"):
            from runner.tasks.tagging.spans import tagged_answer

            (field,) = self.settings["fields"]
            words = np.concatenate([self.run(each)[each[f"{field['name']}.word_starts"][0] > 0] for each in passes])
            best = self._decode(words)
            tags, probabilities = [tagging["labels"][n] for n in best], np.exp(words[np.arange(len(best)), best])
            sentence = _as_sentence(self.inputs.cells(row)[field["columns"][0]])
            values = tagged_answer(sentence, tags, probabilities, "entities" in header)
        else:
            predictions = self.run(passes[0])
            values = [predictions.tolist()] if self.settings["is_one_list"] else predictions.ravel().tolist()
        return values[0] if header == ["prediction"] else dict(zip(header, values, strict=True))


def _as_text(cell: Any) -> str:
    return without_surrogates(as_text(cell))


def _as_sentence(cell: Any) -> str | list[str]:
    return [_as_text(word) for word in cell] if isinstance(cell, list | tuple) else _as_text(cell)


class _WithoutPandas:
    """Arrow imports pandas wherever that is installed, which would double the script's start."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name, name=name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", action="store_true", help="print the label, or null below the least confidence")
    parser.add_argument("--top-k", type=int, metavar="K", help="print only the K likeliest labels")
    parser.add_argument("--threads", type=int, default=1, help="for each row; 0 takes every core")
    flags = parser.parse_args()
    sys.meta_path.insert(0, _WithoutPandas())
    model = Model(threads=flags.threads)
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            if line.strip():
                print(json.dumps(model.predict([json.loads(line)], flags.labels, flags.top_k)[0]), flush=True)
        except (json.JSONDecodeError, UnicodeDecodeError):
            parser.exit(2, f"Line {number} is not JSON in UTF-8. Put a text in double quotes.\n")
        except UsageError as error:
            parser.exit(2, f"Line {number}: {error}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
