"""A trained model with all that it needs to answer: what `runner.load` gives, and a transform's `model`."""

import copy
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from runner.console import notice
from runner.data.batch import Batch
from runner.data.held_out import HeldOut
from runner.data.padding import Padding
from runner.errors import UsageError, nearest, require
from runner.models.base import Model
from runner.models.precision import FLOAT32, in_precision
from runner.models.search import Search
from runner.tasks.base import Scored, Task
from runner.tasks.decisions import checked_decisions
from runner.tasks.running import ForwardPass, device_of, run_model

_ROWS_AT_ONCE = 50_000
_CELLS_AT_ONCE = 1_000_000  # rows times outputs; each costs about 60 bytes on its way to the output


@dataclass
class Predictor:
    model: Model
    task: Task
    padding: Padding
    search: Search | None = None  # set by `decoding`; None is the run's own way
    generator: torch.Generator | None = None  # gives the seed of each part that is sampled
    precision: str = FLOAT32  # of the model; losses and probabilities are never below float32
    cuts: Counter[str] = field(default_factory=Counter)  # of the rows since `tell_of_cuts`

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Stop the tokenizer's worker processes, if it has any."""
        self.task.encoding.tokenizer.close()

    @property
    def labels(self) -> list[str]:
        return list(self.task.target.labels)

    def predict(
        self, inputs: Iterable[Any], labels: bool = False, top_k: int | None = None, **decoding: Any
    ) -> list[Any]:
        """Return {label: probability}, or the one prediction, for each input.

        `inputs` is a list or Series of texts or paths of clips, a list of dicts, or a table: a DataFrame, an Arrow
        table, a Dataset or a dict of columns. A model that writes takes the keywords of `decoding`, and given any of
        them a language model continues each text instead of scoring it. With `labels`, a classifier gives its label,
        or a list of them if a row may have several. With `top_k`, it gives only so many of the likeliest.
        """
        if labels or top_k is not None:
            require(not labels or top_k is None, "Give either labels=True or top_k, and not both.")
            decisions = checked_decisions(self.task.decisions(), "labels=True" if labels else "top_k", top_k)
            by_row = [list(answer.values()) for answer in self.predict(inputs, **decoding)]
            return [decisions.top(row, top_k) if top_k else decisions.label(row) for row in by_row]
        if decoding:
            return self.decoding(**decoding).predict(inputs)
        rows = self._table(_listed(inputs, self.task.encoding.columns.inputs))
        answers = []
        for part in self.parts(rows):
            scored = self.score(part)
            if unread := self.task.unanswered(scored, part):
                raise UsageError(
                    f"{unread[0]} is missing, empty or corrupt. Give the path of a WAV, FLAC, MP3 or Ogg file."
                )
            header, values = self.answer_table(scored, part)
            answers += [row[0] if header == ["prediction"] else dict(zip(header, row, strict=True)) for row in values]
        self.tell_of_cuts()
        return answers

    def embed(self, inputs: Iterable[Any], matches: bool = False) -> np.ndarray:
        """Return a vector for each input, as [inputs, width]. It takes the same kinds of inputs as `predict`.

        With `matches`, the texts are those to be found, for which a checkpoint may have a prompt of their own.
        """
        require(self.task.gives_vectors, f"A {self.task.kind} model gives no vectors. Use predict.")
        if matches and (fields := self.task.target.inputs_for_matches()):
            task = copy.copy(self.task)
            task.encoding = replace(task.encoding, inputs=fields)
            return replace(self, task=task).embed(inputs)
        rows = self._table(_listed(inputs, self.task.encoding.columns.inputs))
        vectors = [self.score(part).predictions for part in self.parts(rows)]
        return np.concatenate(vectors) if vectors else np.zeros((0, self.task.num_outputs), np.float32)

    def decoding(
        self,
        temperature: float | None = None,
        top_p: float | None = None,
        beams: int | None = None,
        max_length: int | None = None,
        seed: int | None = None,
    ) -> "Predictor":
        """Return this model set to write in another way. It samples with a `top_p`, or a `temperature` above 0."""
        own = self.task.search()  # first, since a task that writes no text refuses
        require(temperature is None or 0 <= temperature < np.inf, "The temperature must be 0 or more.")
        require(top_p is None or 0 < top_p <= 1, "Top-p must be above 0, and 1 at most.")
        require(top_p is None or temperature != 0, "Top-p cannot apply at a temperature of 0. Remove one of them.")
        require(beams is None or beams >= 1, "The number of beams must be 1 or more.")
        require(max_length is None or max_length >= 1, "The maximum length must be 1 or more.")
        samples = bool(temperature or top_p)
        require(not samples or beams in (None, 1), "Beams cannot apply when sampling. Remove them, or the temperature.")
        require(samples or seed is None, "A seed applies only to sampling. Give a temperature too.")
        search = replace(own, beams=beams or own.beams, max_length=max_length or own.max_length)
        if samples:
            search = replace(search, beams=1, temperature=temperature or 1.0, top_p=top_p or 1.0)
        return replace(self, search=search, generator=torch.Generator().manual_seed(seed or 0))

    def answer_table(self, scored: Scored, rows: pa.Table) -> tuple[list[str], list[list[Any]]]:
        """Return the header and the rows that `predict` gives."""
        if self.search is not None:
            return ["prediction"], [[output.text] for output in scored.predictions]
        return self.task.answer_table(scored, rows)

    def sample(self, count: int, temperature: float = 1.0, max_length: int | None = None, seed: int = 0) -> list[str]:
        """Return texts that a language model writes from nothing, of at most padding.max_length tokens."""
        return self.task.sample(self.model, self.padding, count, temperature, max_length, seed)

    def parts(self, rows: pa.Table) -> Iterator[pa.Table]:
        """Cut rows into parts to `score`, so that memory grows neither with the rows nor with the outputs."""
        width = len(self.labels) or (1 if self.task.per_step else self.task.num_outputs)
        size = max(1, min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // max(1, width)))
        return (rows.slice(start, size) for start in range(0, len(rows), size))

    @torch.no_grad()
    def score(self, rows: pa.Table) -> Scored:
        """Return the predictions for these rows, and their losses if the rows have their targets."""
        if self.search is None and not self.task.always_writes:
            return self._forward(rows)
        places, zeros = np.arange(len(rows)), np.zeros(len(rows))
        has_loss = self.search is None and self.task.target.is_labelled(rows)
        if not has_loss and self.task.target.plans_answer:  # a causal model tells of its shortened prompts itself
            self._held_out(rows)
        scored = self._forward(rows) if has_loss else Scored(places, zeros, zeros, zeros, places)
        return replace(scored, predictions=self._write(rows))

    @torch.no_grad()
    def test(self, rows: pa.Table) -> dict[str, Any]:
        """Score labelled rows as a run scores its test rows, and return the keys that results.json has for that."""
        task, scored = self.task, self._forward(rows)
        with in_precision(self.model, device_of(self.model), self.precision):
            for row, output in task.decode_split(self.model, rows, self.padding, "test", (0, 1)).items():
                scored.predictions[row] = output
        self.tell_of_cuts()
        found = task.after_test(scored, rows).results
        scores = {f"test/{key}": value for key, value in task.report(scored, rows).items()}
        return {"data/test_rows": len(rows), **scores, **found, **task.calibration_results()}

    def outputs(self, rows: pa.Table) -> Iterator[tuple[Any, Batch]]:
        """Yield the logits of each batch of these rows, with that batch."""
        return ((result.logits, result.batch) for result in self._passes(rows))

    def tell_of_cuts(self) -> None:
        """Say how much the padding's limit has kept from the model since the last call, if anything."""
        if (cuts := self.cuts)["shortened"]:
            notice(
                f"padding.max_length={self.padding.max_length} shortens {cuts['shortened']:,} of {cuts['rows']:,} "
                f"rows, and cuts off {cuts['lost'] / cuts['tokens']:.0%} of all tokens. The commands predict and "
                f"evaluate take a higher limit, or another padding.truncate than {self.padding.truncate}."
            )
        self.cuts.clear()

    def _held_out(self, rows: pa.Table) -> HeldOut:
        """Encode the rows, and count what is cut off."""
        held_out = HeldOut.of(rows, self.task.encoding, self.padding)
        if not self.task.target.whole_when_held_out:
            lengths = held_out.items.lengths
            lost = (lengths - self.padding.kept(lengths)).sum(axis=1)
            self.cuts.update(rows=len(rows), shortened=(lost > 0).sum(), tokens=lengths.sum(), lost=lost.sum())
        return held_out

    def _passes(self, rows: pa.Table) -> Iterator[ForwardPass]:
        self.model.eval()
        for batch in self._held_out(rows).batches():
            yield run_model(self.model, self.task, batch, self.precision)

    def _forward(self, rows: pa.Table) -> Scored:
        return self.task.join([result.score() for result in self._passes(rows)])

    def _write(self, rows: pa.Table) -> np.ndarray:
        """Return an Output for each row. The caller's generator is left as it was."""
        device = device_of(self.model)
        with (
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
            in_precision(self.model, device, self.precision),
        ):
            if self.generator is not None:
                torch.manual_seed(int(torch.randint(2**62, (), generator=self.generator)))
            return self.task.write_rows(self.model.eval(), rows, self.padding, self.search or self.task.search())

    def _table(self, inputs: list[Any]) -> pa.Table:
        columns = self.task.encoding.columns
        rows = []
        for number, row in enumerate(inputs):
            if not isinstance(row, Mapping) or self.task.target.is_one_cell(row):
                require(
                    len(columns.inputs) == 1, f"This model reads {', '.join(columns.inputs)}. Give a dict for each row."
                )
                row = {columns.inputs[0]: row}
            if missing := [name for name in columns.inputs if name not in row]:
                offer = nearest(missing[0], row)
                raise UsageError(f"Input {number} has no '{missing[0]}'; give None where it is missing. {offer}")
            rows.append(row)
        readers = {name: field.from_python for field in self.task.encoding.fields for name in field.columns}
        table = {}
        for name in columns.inputs:
            read = readers.get(name, self.task.target.from_python)  # a target may lay out the input itself
            try:
                table[name] = read([row[name] for row in rows])
            except (pa.ArrowException, TypeError) as error:
                raise UsageError(f"The values of '{name}' are not all numbers, or not all text: {error}") from None
        return pa.table(table)


def _listed(inputs: Any, wanted: Sequence[str]) -> list[Any]:
    """Return an entry for each row. Iterating over most kinds of table would give their columns instead."""
    single = "predict takes a list. Put a single input in one: predict([text])."
    is_many = isinstance(inputs, Iterable) or hasattr(inputs, "__len__")
    require(is_many and not isinstance(inputs, str | bytes | os.PathLike), single)
    if isinstance(inputs, pa.Array | pa.ChunkedArray):
        return list(inputs.to_pylist())
    if hasattr(inputs, "features"):  # a Dataset or an IterableDataset; a DataFrame only if it has such a column
        import datasets

        if isinstance(inputs, datasets.Dataset | datasets.IterableDataset):
            return _rows_of_dataset(inputs, wanted)
    names = inputs if isinstance(inputs, Mapping) else getattr(inputs, "column_names", getattr(inputs, "columns", None))
    if names is None:
        return list(inputs)
    _require_columns(wanted, list(names))
    columns = [_listed(inputs[name], ()) for name in wanted]
    require(len(set(map(len, columns))) == 1, f"The columns {', '.join(wanted)} must have the same length.")
    return [dict(zip(wanted, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _rows_of_dataset(dataset: Any, wanted: Sequence[str]) -> list[Any]:
    """Return the rows, with the numbers of a ClassLabel column turned into its names, as training reads them."""
    features = dataset.features or {}  # those of a stream may be unknown
    if features:
        _require_columns(wanted, features)
        dataset = dataset.select_columns(list(wanted))
    rows = list(dataset.with_format(None))
    for name in wanted:
        if classes := getattr(features.get(name), "names", None):
            for row in rows:
                row[name] = None if row[name] is None or row[name] < 0 else classes[row[name]]
    return rows


def _require_columns(wanted: Sequence[str], names: Collection[Any]) -> None:
    for name in wanted:
        require(name in names, f"The table has no '{name}', which this model reads. {nearest(name, names)}")
