"""The product's data side, with no model.

As a script, from the file to the first batch, and then it writes its peak memory in bytes to MARK:
python -m benchmarks.ours.preparing MARK OVERRIDES
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from benchmarks.clock import now
from benchmarks.launches import own_peak_bytes
from runner.config.compose import compose
from runner.config.experiment import build_experiment
from runner.config.overrides import quote_overrides
from runner.data.batch import Batch
from runner.data.epoch import Position, Slot, steps_from
from runner.runs.atomic import write_text
from runner.training.experiment import Experiment, Prepared


def experiment_of(overrides: Sequence[str]) -> Experiment:
    return build_experiment(compose(quote_overrides(list(overrides), sweep=False)).config)


@contextmanager
def prepare(overrides: Sequence[str]) -> Iterator[Prepared]:
    experiment = experiment_of(overrides)
    with Prepared(experiment, experiment.source.open()) as prepared:
        prepared.encode()
        yield prepared


def batches(prepared: Prepared) -> Iterator[Batch]:
    """Those of the whole run, as the training loop gets them."""
    pipeline = prepared.pipeline
    return (pipeline.pad(Slot(step, 0)).tensors() for step in steps_from(Position(), pipeline.windows(Position())))


def tokenize(repeat: int, overrides: list[str]) -> dict[str, float]:
    """A new tokenizer, so that it remembers nothing of the repeat before."""
    experiment = experiment_of(overrides)
    corpus, tokenizer = experiment.source.open(), experiment.tokenizer
    texts = corpus.train[corpus.columns.text[0]]
    tokenizer.identity()  # loads a pretrained one
    started = now()
    if tokenizer.learns:
        tokenizer.fit(texts, pa.chunked_array([], pa.large_string()))
    chunks = list(tokenizer.encode(texts, ([], [])))
    return {"seconds": now() - started, "tokens": sum(len(ids) for ids, _ in chunks)}


def make_batches(repeat: int, overrides: list[str]) -> dict[str, float]:
    with prepare([*overrides, f"seed={repeat}"]) as prepared:
        next(batches(prepared))  # imports torch
        started = now()
        count = sum(len(batch.rows) for batch in batches(prepared))
        return {"rate": count / (now() - started)}


def main(mark: str, *overrides: str) -> None:
    with prepare(overrides) as prepared:
        next(batches(prepared))
        write_text(Path(mark), str(own_peak_bytes()))


if __name__ == "__main__":
    main(*sys.argv[1:])
