"""The benchmarks' arithmetic, and the tuned paths beside their plain versions. Nothing here asserts a time."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
import xxhash
from support import TESTS, TINY, prepare, read_csv, table

from runner.data.batch import Padded
from runner.data.corpus import take_rising
from runner.data.split import hash_rows
from runner.models.base import reorder
from runner.models.recurrent import Recurrent
from runner.training.loop.module import clip_by_norm


@pytest.fixture(autouse=True)
def benchmarks_importable(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent)


def test_a_ratio_is_the_median_of_each_repeats_own_and_is_judged_unrounded():
    from benchmarks.report import Line, speedup

    ours, theirs = (
        [{"rate": 30, "seconds": 1}, {"rate": 8, "seconds": 4}, {"rate": 20, "seconds": 2}],
        [
            {"rate": 10, "seconds": 9},
            {"rate": 2, "seconds": 2},
            {"rate": 20, "seconds": 3},
        ],
    )
    by_rate, by_time = speedup("", "", ours, theirs, 3, 4, "rows/s"), speedup("", "", ours, theirs, 1.6, None)
    assert by_rate.cells()[2:] == ["20.0 rows/s", "10.0 rows/s", "3.00x (1.00 to 4.00)", "3x: held", "4x: **missed**"]
    assert by_time.cells()[2:] == ["2.00 s", "3.00 s", "1.50x (0.500 to 9.00)", "1.6x: **missed**", ""]
    assert not Line("", "", "", "", [0.9499], "x").reaches(0.95)
    assert not Line("", "", "", "", [5.0], "x", qualifies=False).reaches(1.3)
    assert Line("", "", "", "", [40, 95, 50], "s", 90, 30).cells()[-2:] == ["90 s: held", "30 s: **missed**"]


def test_the_meter_counts_real_tokens_after_the_first_step_and_stops_the_loop(monkeypatch):
    from benchmarks import meter

    monkeypatch.setattr(meter, "own_time", iter([100.0, 101.0, 104.0]).__next__)
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    with meter.metered(3) as watched:
        for real in (9, 2, 6, 7):
            meter.feed(torch.arange(10) < real)
            optimizer.step()
    assert watched.sample() == {"seconds": 4.0, "steps": 2, "rate": 2.0, "padding": 0.6}


@pytest.mark.parametrize("clip", [0.05, 100])
def test_the_bare_loop_ends_with_the_products_weights(reviews, clip):
    from benchmarks.ours.training import bare_loop, train

    overrides = [*table(reviews), *TINY, "padding.batch_size=16", "trainer.max_epochs=2"]
    overrides.append(f"trainer.gradient_clip_val={clip}")
    ours, bare = train(1, overrides), bare_loop(1, overrides)
    assert (ours["weights"], ours["steps"], ours["padding"]) == (bare["weights"], bare["steps"], bare["padding"])
    assert bare_loop(2, overrides)["weights"] != ours["weights"]


def test_the_few_batches_that_are_timed_hold_the_epochs_share_of_padding():
    from benchmarks.peers.batches import typical_batches

    rng = np.random.default_rng(0)
    lengths = np.minimum(rng.integers(1, 500, 4000), 256)
    batches, epoch_padding = typical_batches(lengths, 4, 8, rng)
    assert 1 - lengths[batches].sum() / (4 * lengths[batches].max(axis=1).sum()) == pytest.approx(
        epoch_padding, abs=0.02
    )
    assert 0.2 < epoch_padding < 0.3


def test_generated_listings_are_read_whole_and_their_vocabulary_keeps_growing(tmp_path):
    from benchmarks.listings import write_listings

    rng = random.Random(0)
    words = ["".join(rng.choices('abcdefgh"', k=6)) for _ in range(500)]
    write_listings(tmp_path / "train.tsv", 4000, pa.array([" ".join(rng.choices(words, k=5000))]))
    with prepare("data=mercari", f"data.path={tmp_path / 'train.tsv'}") as prepared:
        corpus = prepared.corpus
    assert len(corpus.train) + len(corpus.val) + len(corpus.test) == 4000
    written = pc.list_flatten(pc.utf8_split_whitespace(corpus.train["item_description"]))
    assert pc.count_distinct(written).as_py() > 2 * pc.count_distinct(written[: len(written) // 4]).as_py()


@pytest.mark.parametrize("places", [[], [0], [9], [2, 3, 3, 7], list(range(10))])
def test_taking_rows_chunk_by_chunk(places):
    texts = pa.chunked_array([list("abc"), [], list("defg"), list("hij")], pa.large_string())
    rows, places = pa.table({"text": texts, "number": np.arange(10)}), np.array(places, dtype=np.int64)
    assert take_rising(rows, places).equals(rows.take(places))


def test_hashing_rows_a_column_at_a_time():
    cells = pa.array(["x\r", "a", "", None, "b\r\nc", "d\re", "é\0"], pa.large_string())
    for texts in (cells[1:4], cells[3:], pa.chunked_array([cells[1:3], cells[:0], cells[5:]])):
        expected = []
        for number, text in enumerate(texts.to_pylist()):
            first = xxhash.xxh3_64_intdigest((text or "").replace("\r\n", "\n").replace("\r", "\n").encode(), 7)
            expected.append(xxhash.xxh3_64_intdigest(str(number).encode(), first))
        assert hash_rows([texts, pa.array(range(len(texts)))], 7).tolist() == expected


def test_a_table_of_many_chunks_is_split_like_one(reviews, monkeypatch):
    with prepare(*table(reviews)) as whole:
        pass
    monkeypatch.setattr("runner.data.files.decoding.BLOCK_BYTES", 1000)
    monkeypatch.setattr("runner.data.files.formats.delimited.CHUNK_BYTES", 1000)
    with prepare(*table(reviews)) as chunked:
        assert chunked.corpus.train["review"].num_chunks > 5
    for split in ("train", "val", "test", "head"):
        assert getattr(chunked.corpus, split).equals(getattr(whole.corpus, split))
    assert chunked.corpus.digest == whole.corpus.digest
    assert chunked.corpus.head["review"].to_pylist() == [row["review"] for row in read_csv(reviews)]


@pytest.mark.parametrize("most", [0.5, 5.0, 50.0])
def test_clipping_is_torchs(most):
    ours, theirs = ([torch.zeros(2, requires_grad=True) for _ in range(2)] for _ in range(2))
    ours[0].grad, theirs[0].grad = torch.tensor([3.0, 4.0]), torch.tensor([3.0, 4.0])
    clip_by_norm(iter(ours), most)
    torch.nn.utils.clip_grad_norm_(theirs, most)
    assert torch.equal(ours[0].grad, theirs[0].grad)


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_mirroring_gives_the_outputs_and_gradients_of_plain_indexing(cell):
    torch.manual_seed(0)
    layers, values = Recurrent(cell, 4, 3, 1, 0.0, True), torch.randn(5, 7, 4, requires_grad=True)
    lengths, weights = torch.tensor([[7], [0], [3], [1], [6]]), torch.randn(5, 7, 6)
    mirrored = (lengths - 1 - torch.arange(7)) % 7
    backwards = reorder(layers.backwards[0](reorder(values, mirrored))[0].contiguous(), mirrored)
    plain = torch.cat([layers.forwards[0](values)[0], backwards], dim=-1)
    ours = layers(Padded(values, torch.arange(7) < lengths)).values
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad(each, [values, *layers.parameters()], weights) for each in (ours, plain)]
    torch.testing.assert_close(*gradients)
