"""Two real ranks on a remote stream, of which the first reads for both."""

import random
import signal

import pytest
from rank_support import as_ranks, assert_same_run, succeed_as_ranks
from server_support import server  # noqa: F401
from support import train

from runner.runs.folder import RunFolder


@pytest.fixture
def remote(server):  # noqa: F811
    rng = random.Random(0)
    lines = [" ".join(f"w{rng.randrange(50)}" for _ in range(rng.randint(2, 40))) for _ in range(150)]
    server.files["/a.txt"] = "\n".join(lines).encode()
    return [
        "data=text", f"data.path={server.url}/a.txt", "data.mix_by=tokens", "data.epoch_rows=40", "tokenizer=word",
        "padding.max_length=24", "padding.batch_size=8", "model.hidden=16", "model.layers=1", "model.dropout=0",
        "logger=none", "trainer=cpu", "trainer.max_epochs=4", "checkpoint.every_n_steps=2", "refresh=augment",
        "refresh.workers=0", "refresh.batch_transforms=[own_batch_code.disturb_ranks]",
    ]  # fmt: skip


def test_two_ranks_fetch_once_train_like_one_process_and_resume_exactly(server, remote, tmp_path):  # noqa: F811
    whole, parts = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "parts")
    succeed_as_ranks(2, *remote, f"hydra.run.dir={whole.path}")
    sent = server.sent.pop("/a.txt")
    one = train(tmp_path / "one", *remote, "trainer.accumulate_grad_batches=2")
    assert sent == server.sent["/a.txt"]
    print("times sent", sent / len(server.files["/a.txt"]))
    for key in "progress/steps", "padding/share", "val/loss", "test/loss":
        assert whole.results()[key] == pytest.approx(one.results()[key], abs=1e-4)

    first, second = as_ranks(2, *remote, f"hydra.run.dir={parts.path}", env={"DISTURB": f"1 {signal.SIGKILL} 1 2"})
    assert (first.code, second.code) == (1, -signal.SIGKILL) and "Another rank has ended" in first.err
    stopped = as_ranks(2, "resume", parts.path, env={"DISTURB": f"1 {signal.SIGTERM} 2 1"})
    assert [each.code for each in stopped] == [128 + signal.SIGTERM] * 2
    assert "Resuming at epoch 2" in succeed_as_ranks(2, "resume", parts.path)[0].err
    assert_same_run(parts, whole)
