"""A run that goes on with other ranks, strategy, precision or threads, against one that never stopped."""

import random
import signal

import pytest
import torch
from own_going_on import WATCHED, noted_steps
from rank_support import as_ranks
from safetensors.torch import load_file
from support import TINY, read_csv, refuse, run, slow_but, succeed, table, train

from runner.launch import hardware
from runner.runs.folder import RunFolder

STOPPED = 128 + signal.SIGTERM
PLAIN = [*TINY, WATCHED, "model.dropout=0", "padding.batch_size=7", "baseline.linear=false"]


@pytest.fixture
def data(reviews, tmp_path):
    rng = random.Random(0)
    lines = [" ".join([f"d{row}", *(f"w{rng.randrange(30)}" for _ in range(rng.randint(2, 9)))]) for row in range(110)]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    stream = ["data=text", f"data.path={tmp_path / 'lines.txt'}", "samples.count=0", "padding.max_length=48"]
    return {
        "table": [*table(reviews), "data.window_rows=40", "trainer.max_epochs=2"],
        "stream": [*stream, "padding=bucketed", "trainer.max_epochs=2"],
        "packed": [*stream, "padding=packed", "padding.max_length=16", "trainer.max_epochs=2"],
    }


def on_ranks(count, arguments, monkeypatch, **environment):
    """The first rank's Outcome. A single rank runs in this process."""
    if count > 1:
        return as_ranks(count, *arguments, env=environment)[0]
    with monkeypatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, str(value))
        return run(*arguments)


MOVES = [
    *((kind, ranks) for kind in ("table", "stream", "packed") for ranks in ("2 1", "1 2")),
    *(("table", ranks) for ranks in ("3 2", "2:fsdp 1", "2:fsdp 2:ddp", "2:fsdp 3", "1 2:fsdp")),
]


@pytest.mark.parametrize(("kind", "move"), slow_but(MOVES, ("table", "2:fsdp 1"), ("stream", "1 2")))
def test_each_step_keeps_its_rows_on_other_ranks(kind, move, data, tmp_path, monkeypatch):
    def placed(side):
        count, _, strategy = side.partition(":")
        return int(count), [f"trainer.devices={count}", *([f"trainer.strategy={strategy}"] if strategy else [])]

    (before, first), (after, second) = map(placed, move.split())
    whole, parts = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "parts")
    (wanted := tmp_path / "wanted").mkdir()
    (notes := tmp_path / "notes").mkdir()
    command = [*data[kind], *PLAIN]
    accumulating = [*command, f"trainer.accumulate_grad_batches={before}", f"hydra.run.dir={whole.path}"]
    assert (outcome := on_ranks(1, accumulating, monkeypatch, NOTES=wanted)).code == 0, outcome.err

    begin = [*command, *first, f"hydra.run.dir={parts.path}"]
    assert (outcome := on_ranks(before, begin, monkeypatch, NOTES=notes, STOP_AFTER="0 3")).code == STOPPED, outcome.err
    config = parts.config()
    outcome = on_ranks(after, ["resume", parts.path, *second], monkeypatch, NOTES=notes)
    assert outcome.code == 0 and "after step 3" in outcome.err, outcome.err

    steps, results = noted_steps(notes), parts.results()
    assert steps == noted_steps(wanted)
    for epoch in (0, 1):
        ids = [row for place, rows in steps.items() if place[0] == epoch for row in rows]
        assert len(set(ids)) == results["data/train_rows"]
        assert len(ids) == len(set(ids)) or kind == "packed"  # where a text runs on into the next row
        assert not set(ids) & {row["id"] for row in read_csv(parts.rows_dir / "split.csv") if row["split"] != "train"}
    assert (results["ranks"], results["resume/exact"], parts.config()) == (after, False, config)
    for key in ("progress/steps", "best/step", "val/loss", "test/loss"):
        assert results[key] == pytest.approx(whole.results()[key], abs=1e-4)
    weights = [load_file(folder.model_dir / "model.safetensors") for folder in (parts, whole)]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


def test_the_latest_precision_stays_and_the_run_is_no_longer_exact(data, tmp_path, monkeypatch):
    folder = RunFolder(tmp_path / "run")
    command = [*data["table"], *PLAIN, f"hydra.run.dir={folder.path}"]

    def stopped(after, *arguments):
        assert on_ranks(1, arguments, monkeypatch, STOP_AFTER=after).code == STOPPED
        return folder.results()["precision"], folder.results()["resume/exact"]

    assert stopped("0 2", *command) == ("32-true", True)
    assert stopped("0 4", "resume", folder.path, "trainer.accelerator=auto") == ("32-true", True)
    assert "accumulate_grad_batches: 1 then, 2 now" in refuse(*command, "trainer.accumulate_grad_batches=2")
    assert stopped("0 6", "resume", folder.path, "trainer.precision=bf16-mixed") == ("bf16-mixed", False)
    succeed("resume", folder.path)
    assert (folder.results()["precision"], folder.results()["resume/exact"]) == ("bf16-mixed", False)
    assert "trainer.precision: bf16-mixed then, 32-true now" in refuse(*command, "trainer.precision=32-true")


@pytest.mark.parametrize(("asked", "cores", "threads"), [(None, 4, 2), ("1", 4, 1), (None, 1, 1)])
def test_a_run_keeps_its_threads_unless_told_or_short_of_cores(asked, cores, threads, data, tmp_path, monkeypatch):
    folder = train(tmp_path / "run", *data["table"], *PLAIN, "trainer.max_epochs=0")
    folder.write_results(folder.results() | {"status": "interrupted", "threads": 2})
    monkeypatch.setattr(hardware, "cores", lambda: cores)
    monkeypatch.setenv("OMP_NUM_THREADS", asked) if asked else monkeypatch.delenv("OMP_NUM_THREADS")
    succeed("resume", folder.path)
    assert (folder.results()["threads"], folder.results()["resume/exact"]) == (threads, threads == 2)
    assert torch.get_num_threads() == 1
