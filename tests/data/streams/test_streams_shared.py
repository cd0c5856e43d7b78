"""Ranks share the work on a stream. Threads stand in for them, and one process that accumulates is the reference."""

import json
import pickle
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from server_support import server  # noqa: F401
from stream_support import write
from support import inspect, prepare, write_reviews

from runner.config.compose import compose
from runner.config.experiment import build_experiment
from runner.data import window_size
from runner.data.distributed import RankFailed
from runner.data.epoch import Position, Slot, steps_from
from runner.data.streams import mixture, stream, survey
from runner.errors import RunError
from runner.training.experiment import Prepared

WORDS = ["data=text", "tokenizer=word", "trainer.max_epochs=1", "refresh.workers=0", "padding.max_length=32"]


class ThreadExchange:
    def __init__(self, rank, slots, barrier):
        self.rank, self.count, self.slots, self.barrier = rank, len(slots), slots, barrier

    def gather(self, value):
        self.slots[self.rank] = pickle.dumps(value)
        self.barrier.wait()
        values = list(map(pickle.loads, self.slots))
        self.barrier.wait()
        return values


@pytest.fixture(autouse=True)
def small_bounds(monkeypatch):
    monkeypatch.setattr(stream, "SURVEY_BYTES", 8000)
    monkeypatch.setattr(survey, "_TURN_BYTES", 2000)
    monkeypatch.setattr(mixture, "WINDOW_BYTES", 64 << 10)
    monkeypatch.setattr(window_size, "_SAMPLE_ROWS", 200)


def documents(count, seed=0):
    """Most are short, and a few are longer than padding.max_length."""
    rng = random.Random(seed)
    return [" ".join(f"w{n}" for n in rng.choices(range(90), k=2 + int(rng.expovariate(0.1)))) for _ in range(count)]


@contextmanager
def prepared_ranks(count, *overrides):
    """The data is opened once and handed to the others, as a launch does it."""
    config = compose([*overrides, f"trainer.devices={count}"]).config
    opened = pickle.dumps(build_experiment(config).source.open())
    slots, barrier = [None] * count, threading.Barrier(count, timeout=60)
    with ExitStack() as stack:
        ranks = [stack.enter_context(Prepared(build_experiment(config), pickle.loads(opened))) for _ in range(count)]
        for rank, prepared in enumerate(ranks):
            prepared.pipeline.share_work(ThreadExchange(rank, slots, barrier))
        yield ranks


def batches_of(prepared, rank=0, ranks=1):
    pipeline, batches = prepared.pipeline, {}
    for step in steps_from(Position(), pipeline.windows(Position())):
        for index in range(rank, len(step.batches), ranks):
            slot = Slot(step, index)
            batch = pipeline.pad(slot)
            arrays = [*(field.values for field in batch.fields.values()), getattr(batch.target, "values", batch.target)]
            arrays += [batch.target_mask, batch.rows, *batch.dense.values()]
            batches[slot.key] = [np.asarray(array).tolist() for array in arrays], step.progress, step.after
    return batches


def on_threads(ranks):
    with ThreadPoolExecutor(len(ranks)) as threads:
        return [threads.submit(batches_of, prepared, rank, len(ranks)) for rank, prepared in enumerate(ranks)]


def all_batches(ranks):
    return {key: batch for future in on_threads(ranks) for key, batch in future.result().items()}


def count_tokenizing(prepared, counts, name):
    encode_chunk = prepared.encoding.tokenizer.encode_chunk

    def counting(texts):
        ids, lengths = encode_chunk(texts)
        counts[name] += len(ids)
        return ids, lengths

    prepared.encoding.tokenizer.encode_chunk = counting


@pytest.mark.parametrize("mix_by", ["rows", "tokens"])
def test_eight_ranks_share_the_tokenizing_and_fetch_a_byte_once(server, mix_by):  # noqa: F811
    for name in "ab":
        server.files[f"/{name}.txt"] = "\n".join(documents(2500, name)).encode()
    settings = [*WORDS, f"data.path={server.url}/a.txt", f"+data.sources.b.path={server.url}/b.txt"]
    settings += [f"data.mix_by={mix_by}", "data.epoch_rows=4400", "padding.batch_size=4"]
    tokens = Counter()
    with prepare(*settings, "trainer.accumulate_grad_batches=8") as alone:
        count_tokenizing(alone, tokens, "alone")
        wanted = batches_of(alone)
    sent_to_one, server.sent = server.sent, Counter()
    with prepared_ranks(8, *settings) as ranks:
        for rank, prepared in enumerate(ranks):
            count_tokenizing(prepared, tokens, rank)
        assert all_batches(ranks) == wanted
    assert max(after.window for *_, after in wanted.values()) > 0
    shares = [tokens[rank] / tokens["alone"] for rank in range(8)]
    print("largest share of the tokenizing", max(shares))
    assert min(shares) > 0.1 and max(shares) < 0.25
    assert server.sent == sent_to_one


def drop_or_double(row, rng):
    CALLS[threading.get_ident()] += 1
    return [row] * int(rng.integers(3))


def reverse_window(table, rng):
    return table.take(np.arange(len(table))[::-1])


CALLS = Counter()


def test_ranks_share_the_transforms_and_get_the_items_of_one_process(tmp_path):
    path = write(tmp_path / "a.txt", documents(2000))
    names = ",".join(f"{__name__}.{name}" for name in ("drop_or_double", "reverse_window", "drop_or_double"))
    settings = [*WORDS, f"data.path={path}", f"refresh.transforms=[{names}]", "data.epoch_rows=1500"]
    with prepare(*settings, "trainer.accumulate_grad_batches=3") as alone:
        CALLS.clear()
        wanted, calls = batches_of(alone), CALLS.total()
    with prepared_ranks(3, *settings) as ranks:
        CALLS.clear()
        assert all_batches(ranks) == wanted
    assert CALLS.total() == calls and max(CALLS.values()) < calls / 2


@pytest.mark.parametrize("kind", ["chat", "pair", "no text"])
def test_other_fields_are_joined_also_when_a_rank_gets_no_row(tmp_path, kind):
    if kind == "chat":
        rows = [{"prompt": text, "completion": text[:9]} for text in documents(60)]
        path = write(tmp_path / "chats.jsonl", map(json.dumps, rows))
        settings = ["data=chat", f"data.path={path}", "data.stream=true", "model=transformer", "tokenizer=word"]
        settings += ["padding.max_length=30"]
    else:
        path = write_reviews(tmp_path / "reviews.csv", rows=60)
        inputs = "data.pair=[review,title]" if kind == "pair" else "data.numeric=weight"
        settings = ["data=mix", f"+data.sources.a.path={path}", inputs, "data.target=mood"]
    settings += ["trainer.max_epochs=2", "padding.batch_size=2", "refresh.stages=[{epoch:1,data:{epoch_rows:2}}]"]
    with prepare(*settings, "trainer.accumulate_grad_batches=3") as alone, prepared_ranks(3, *settings) as ranks:
        assert all_batches(ranks) == batches_of(alone)


def test_a_failure_of_one_rank_is_raised_on_all(server, tmp_path):  # noqa: F811
    server.files["/a.txt"] = "\n".join(documents(1000)).encode()
    settings = [*WORDS, f"data.path={server.url}/a.txt", "data.mix_by=tokens", "data.retries=0", "data.epoch_rows=500"]
    with prepared_ranks(3, *settings) as ranks:
        ranks[1].pipeline._scale(0)
        ranks[1].encoding.tokenizer.encode_chunk = lambda texts: 1 / 0
        errors = [future.exception() for future in on_threads(ranks)]
    assert list(map(type, errors)) == [RankFailed, ZeroDivisionError, RankFailed]
    assert "Rank 1 failed with ZeroDivisionError" in str(errors[0])

    with prepared_ranks(3, *settings) as ranks:
        server.faults = iter([500])
        errors = [future.exception() for future in on_threads(ranks)]
    assert all(isinstance(error, RunError) and "HTTP 500" in str(error) for error in errors)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("large") / "a.txt", documents(5000))
    return [*WORDS, f"data.path={path}", "padding.max_length=8", "padding.batch_size=1", "data.epoch_rows=30000"]


def test_a_plan_for_1024_ranks_leaves_little_idle(large, monkeypatch):
    monkeypatch.setattr(mixture, "WINDOW_BYTES", 16 << 10)
    with prepare(*large, "trainer.devices=8", "trainer.num_nodes=128") as prepared:

        def idle():
            steps = steps_from(Position(), prepared.pipeline.windows(Position()))
            work = np.array([[batch.positions * batch.weight for batch in step.batches] for step in steps])
            return 1 - work.sum() / (work.max(axis=1).sum() * 1024)

        assert idle() < 0.05
        prepared.corpus.window_scale = 1
        assert idle() > 0.3


def test_inspect_tells_how_long_ranks_wait(tmp_path):
    """Five batches of one width on four ranks take two steps, and with accumulation one step that is twice as long."""
    path = write(tmp_path / "a.txt", [f"row {row}" for row in range(50)])
    settings = [*WORDS, f"data.path={path}", "padding.batch_size=2", "data.epoch_rows=10"]
    assert inspect(*settings)["epoch/idle_share"] == 0
    for accumulate in 1, 2:
        shown = inspect(*settings, "trainer.devices=4", f"trainer.accumulate_grad_batches={accumulate}")
        assert shown["epoch/idle_share"] == pytest.approx(3 / 8)


def test_windows_keep_their_size_for_ordinary_steps_and_where_it_is_set(large, monkeypatch):
    def window_bytes(*overrides):
        experiment = build_experiment(compose([*large, *overrides]).config)
        with Prepared(experiment, experiment.source.open()) as prepared:
            return sum(map(len, prepared.pipeline.window(0, 0, None).table["text"].to_pylist()))

    usual, large_step = window_bytes(), "trainer.accumulate_grad_batches=256"
    assert usual == pytest.approx(mixture.WINDOW_BYTES, rel=0.01)
    assert window_bytes("trainer.accumulate_grad_batches=8") == window_bytes(large_step, "data.window_scale=1") == usual
    assert window_bytes(large_step) > 2.5 * usual
    monkeypatch.setattr(window_size, "LARGEST_SCALE", 2)
    assert window_bytes(large_step) == pytest.approx(2 * usual, rel=0.01)
