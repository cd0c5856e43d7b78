import json
import random
import shutil
import signal
from collections import Counter

import numpy as np
import pytest
from rank_support import as_ranks, assert_same_run, session_ends, succeed_as_ranks
from support import TINY, prepare, read_csv, refuse, repeatable, start, succeed, table, train, write_reviews

from runner.data.epoch import Position, steps_from
from runner.data.padding.steps import plan_steps
from runner.runs.folder import RunFolder


@pytest.fixture(scope="module")
def prime(tmp_path_factory):
    """131 rows, of which 101 are for training. The validation rows make one batch, so the second rank has none."""
    path = write_reviews(tmp_path_factory.mktemp("prime") / "reviews.csv", rows=131)
    return [
        *table(path), *TINY, "data.val_size=0.05", "data.test_size=0.18", "model.dropout=0", "padding.batch_size=7",
        "trainer.max_epochs=3", "optim.lr=0.03", "trainer.log_every_n_steps=2", "checkpoint.every_n_steps=2",
        "refresh.batch_transforms=[own_batch_code.disturb_ranks]",
    ]  # fmt: skip


@pytest.fixture(scope="module")
def two_ranks(prime, tmp_path_factory):
    """As a sweep's job, with W&B and a cold cache."""
    sweep = tmp_path_factory.mktemp("sweep")
    settings = [each for each in prime if each != "logger=none"]
    succeed("-m", *settings, "trainer.devices=2", f"cache_dir={sweep / 'cache'}", f"hydra.sweep.dir={sweep}")
    return RunFolder(sweep / "0")


def assert_predicts_alike(folder, other):
    rows, wanted = read_csv(folder.predictions_file), read_csv(other.predictions_file)
    assert [row.pop("id") for row in rows] == [row.pop("id") for row in wanted]
    numbers = [np.array([[float(cell) for cell in row.values()] for row in each]) for each in (rows, wanted)]
    print("largest difference", np.abs(numbers[0] - numbers[1]).max())  # the manual's figure, with -s
    np.testing.assert_allclose(*numbers, atol=1e-4, rtol=0)
    assert numbers[0].std(axis=0).max() > 0.01  # a model that says the same of every row would prove nothing


def test_two_ranks_train_like_one_process_that_accumulates(prime, two_ranks, tmp_path):
    one = train(tmp_path, *prime, "trainer.accumulate_grad_batches=2")
    results = two_ranks.results()
    assert (results["ranks"], results["data/train_rows"], results["data/val_rows"], results["progress/epoch"]) == (
        2,
        101,
        7,
        3,
    )
    assert_predicts_alike(two_ranks, one)
    for key in ("progress/steps", "padding/share", "best/step", "val/loss", "val/auc", "test/loss", "test/auc"):
        assert results[key] == pytest.approx(one.results()[key], abs=1e-4)
    for point, wanted in zip(repeatable(two_ranks.metrics()), repeatable(one.metrics()), strict=True):
        assert point == pytest.approx(wanted, abs=1e-4)


def test_ranks_share_one_cache_one_folder_and_one_wandb_run(two_ranks):
    sweep = two_ranks.path.parent
    assert len(list(sweep.rglob("results.json"))) == len(list(sweep.rglob("*.wandb"))) == 1
    entries = Counter(each.parent.name for each in (sweep / "cache").glob("*/*") if each.is_dir())
    assert entries == {"baselines": 1, "tokenizers": 1, "tokens": 3}  # train, val and test


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_a_dead_one_ends_the_job_and_resuming_is_exact(prime, two_ranks, tmp_path):
    folder = RunFolder(tmp_path)
    process = start(
        *prime, "trainer.devices=2", f"hydra.run.dir={tmp_path}", env={"DISTURB": f"1 {signal.SIGTERM} 0 5"}
    )
    error = process.communicate(timeout=300)[1]
    assert (process.returncode, folder.results()["status"], folder.results()["progress/steps"]) == (
        143,
        "interrupted",
        5,
    ), error
    assert [line.split()[0] for line in error.splitlines()] == ["Files", "Rows:", "The", "Saving,", "Stopped."]
    assert session_ends(process)

    process = start("resume", tmp_path, env={"DISTURB": f"1 {signal.SIGKILL} 1 4"})
    error = process.communicate(timeout=300)[1]
    assert process.returncode == 1 and "after step 5" in error and "Traceback" not in error, error
    assert "Rank 1 was killed by SIGKILL" in error and "Rank 1 was killed" in folder.results()["error"]
    assert folder.results()["status"] == "failed" and session_ends(process)

    assert "after step 10" in succeed_as_ranks(2, "resume", tmp_path)[0].err
    assert_same_run(folder, two_ranks)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Of 97, 11 and 2 documents, many of them longer than a row."""
    folder, rng = tmp_path_factory.mktemp("shards"), random.Random(0)
    for number, count in enumerate((97, 11, 2)):
        lines = [" ".join(f"w{rng.randrange(50)}" for _ in range(rng.randint(2, 40))) for _ in range(count)]
        (folder / f"part-{number}.txt").write_text("\n".join(lines))
    return [
        "data=text", f"data.path={folder}", "tokenizer=word", "padding=packed", "padding.max_length=24",
        "padding.batch_size=5", "model.hidden=16", "model.layers=1", "model.dropout=0.2", "logger=none", "trainer=cpu",
        "trainer.max_epochs=2", "checkpoint.every_n_steps=2",
        "refresh.batch_transforms=[own_batch_code.note_tokens,own_batch_code.disturb_ranks]",
    ]  # fmt: skip


@pytest.mark.parametrize("ranks", [2, 3])  # from three on, the order in which gradients are added matters
@pytest.mark.slow
def test_a_packed_stream_gives_each_item_once_and_resumes_exactly_after_a_kill(shards, tmp_path, ranks):
    (notes := tmp_path / "notes").mkdir()
    succeed_as_ranks(ranks, *shards, f"hydra.run.dir={tmp_path / 'whole'}", env={"NOTES": notes})
    seen = [list(map(json.loads, (notes / str(rank)).read_text().splitlines())) for rank in range(ranks)]
    steps = [[(batch["epoch"], batch["step"]) for batch in batches] for batches in seen]
    whole = RunFolder(tmp_path / "whole")
    assert steps == [steps[0]] * ranks and len(steps[0]) == whole.results()["progress/steps"]

    with prepare(*shards) as prepared:  # the documents are cut here, by hand, and not by the pipeline
        tokens = prepared.pipeline.precomputed[-1]
        inputs = [
            tokens.values[first : first + length - 1].tolist()
            for first, length in zip(tokens.starts, tokens.lengths, strict=True)
        ]
        assert len(inputs) + len(prepared.corpus.val) + len(prepared.corpus.test) == 110
    wanted = Counter(tuple(each[first : first + 24]) for each in inputs for first in range(0, len(each), 24))
    for epoch in (0, 1):
        batches = [batch for batches in seen for batch in batches if batch["epoch"] == epoch]
        assert Counter(tuple(piece) for batch in batches for piece in batch["pieces"]) == wanted

    killed = as_ranks(
        ranks, *shards, f"hydra.run.dir={tmp_path / 'parts'}", env={"DISTURB": f"all {signal.SIGKILL} 1 2"}
    )
    assert {each.code for each in killed} == {-signal.SIGKILL}
    assert "Resuming at epoch 1" in succeed_as_ranks(ranks, "resume", tmp_path / "parts")[0].err
    assert_same_run(RunFolder(tmp_path / "parts"), whole)


@pytest.mark.parametrize(
    "more",
    [
        [
            "data.target=price",
            "data.text=[review,title]",
            "data.numeric=weight",
            "padding=longest",
            "data.window_rows=40",
        ],
        pytest.param(
            [
                "data.target=[liked,long]",
                "refresh=augment",
                "refresh.splits=[train,val]",
                "refresh.workers=0",
                "padding=fixed",
                "padding.max_length=20",
                "refresh.stages=[{epoch:1,padding:{option:bucketed}}]",
                "trainer.val_check_interval=0.5",
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["regression", "multilabel-refreshed"],
)
def test_ranks_under_srun_accumulate_too(prime, tmp_path, more):
    one = train(tmp_path / "one", *prime, *more, "trainer.accumulate_grad_batches=4")
    outcomes = succeed_as_ranks(
        2, *prime, *more, "trainer.accumulate_grad_batches=2", f"hydra.run.dir={tmp_path}/{{rank}}", slurm=True
    )
    assert_predicts_alike(RunFolder(tmp_path / "0"), one)
    assert not (tmp_path / "1").exists() and outcomes[1].out == ""


@pytest.mark.slow
def test_two_ranks_transcribe_like_one_process(real_data, tmp_path):
    pytest.importorskip("soundfile")
    settings = [
        "data=audio",
        f"data.path={real_data / 'fsdd'}",
        "data.limit=30",
        "model.hidden=8",
        "model.layers=1",
        "model.dropout=0",
    ]
    settings += ["padding.batch_size=4", "trainer.max_epochs=1", "logger=none", "trainer=cpu"]
    one = train(tmp_path / "one", *settings, "trainer.accumulate_grad_batches=2")
    succeed_as_ranks(2, *settings, f"hydra.run.dir={tmp_path / 'two'}")
    for key in ("val/loss", "test/loss", "test/cer"):
        assert RunFolder(tmp_path / "two").results()[key] == pytest.approx(one.results()[key], abs=1e-4)
    assert [row["id"] for row in read_csv(tmp_path / "two" / "predictions.csv")] == [
        row["id"] for row in read_csv(one.predictions_file)
    ]


def test_an_error_on_one_rank_ends_the_others(prime, tmp_path):
    first, second = as_ranks(2, *prime, f"hydra.run.dir={tmp_path}", env={"DISTURB": "1 0 0 4"})
    assert (first.code, second.code, RunFolder(tmp_path).results()["status"]) == (1, 1, "failed")
    assert "a bug in the user's transform" in second.err
    assert "Another rank has ended" in first.err and "Traceback" not in first.err


@pytest.mark.parametrize(
    ("mistake", "told"),
    [
        (["seed={rank}"], "Rank 1 differs from rank 0 in seed"),
        (["trainer.devices=4"], "Set trainer.devices=2"),
        (["refresh.transforms=[own_batch_code.depend_on_rank]", "refresh.workers=0"], "different vocabularies"),
        (
            ["refresh.transforms=[{_target_:own_batch_code.depend_on_rank,after_calls:101}]", "refresh.workers=0"],
            "different items",
        ),
        (["-m"], "A sweep is started by one process"),
    ],
    ids=["settings", "devices", "vocabulary", "items", "sweep"],
)
def test_ranks_that_do_not_fit_together_are_refused(prime, tmp_path, mistake, told):
    for outcome in as_ranks(2, *prime, *mistake, f"hydra.run.dir={tmp_path}", f"hydra.sweep.dir={tmp_path}"):
        assert outcome.code == 2 and told in outcome.err, outcome.err


def test_a_finished_run_starts_no_ranks(two_ranks, tmp_path):
    copy = shutil.copytree(two_ranks.path, tmp_path / "copy")
    assert "left as it is" in succeed("resume", copy, "name=other").err


def test_nodes_that_nothing_started_are_refused(prime):
    assert "nothing has started the other nodes" in refuse(*prime, "trainer.num_nodes=2")


@pytest.mark.parametrize("nodes", [8, 128])
def test_a_plan_for_many_ranks_covers_every_row_once(tmp_path, nodes):
    path = write_reviews(tmp_path / "reviews.csv", rows=10_007)
    settings = [*table(path), *TINY, "padding.batch_size=2", "data.window_rows=5000", "trainer.max_epochs=1"]
    with prepare(*settings, "trainer.devices=8", f"trainer.num_nodes={nodes}") as prepared:
        steps = list(steps_from(Position(), prepared.pipeline.windows(Position())))
        assert {len(step.batches) for step in steps} == {8 * nodes} and steps[-1].progress == 1
        ids = [
            each
            for step in steps
            for batch in step.batches
            if batch.weight
            for each in step.window.table["_id"].take(step.window.items.rows[batch.items]).to_pylist()
        ]
        assert sorted(ids) == sorted(prepared.corpus.train["_id"].to_pylist())


@pytest.mark.slow
def test_the_imbalance_on_real_lengths_is_what_the_manual_says(real_data):
    """With -s, this prints the manual's table."""
    idle = {}
    for limit in ("batch_size=64", "batch_tokens=4096"):
        with prepare(
            "data=toxic", f"data.path={real_data / 'toxic'}", "tokenizer=word", f"padding.{limit}"
        ) as prepared:
            padding = prepared.pipeline.refresh.stages[0].padding
            real = prepared.encoding.encode(prepared.corpus.train).lengths
        for rows in (100_000, 2_000_000):
            lengths = np.random.default_rng(0).choice(real, rows)
            for ranks in (8, 64, 1024):
                steps = plan_steps(padding, lengths, ranks, np.random.default_rng(0))
                work = np.array([[batch.positions * batch.weight for batch in step] for step in steps])
                idle[limit, rows, ranks] = 1 - work.sum() / (work.max(axis=1).sum() * ranks)
                print(limit, rows, ranks, f"{len(steps)} steps, idle {idle[limit, rows, ranks]:.1%}")
    said = [0.006, 0.055, 0.547, 0, 0.003, 0.047, 0.003, 0.022, 0.177, 0, 0, 0.028]
    assert list(idle.values()) == pytest.approx(said, abs=0.005)
