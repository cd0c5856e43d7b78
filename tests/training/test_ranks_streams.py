"""Two real ranks on a remote stream, of which the first reads for both."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from rank_support import LOOPBACK, as_ranks, assert_same_run, succeed_as_ranks, wait_until
from server_support import server  # noqa: F401
from support import train
from torch import distributed

from runner.data.distributed import RankFailed
from runner.runs.folder import RunFolder
from runner.training.ranks.collectives import GlooExchange
from runner.training.ranks.group import Ranks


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


def test_an_exchange_carries_unequal_values_and_ends_while_a_rank_waits(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    store = distributed.HashStore()

    def group_of(rank):
        group, backend = distributed.ProcessGroup(store, rank, 3), distributed.ProcessGroupGloo(store, rank, 3)
        group._register_backend(torch.device("cpu"), distributed.ProcessGroup.BackendType.GLOO, backend)
        return group

    with ThreadPoolExecutor(4) as threads:
        groups = iter(list(threads.map(group_of, range(3))))
        monkeypatch.setattr(distributed, "new_group", lambda **options: next(groups))
        exchanges = [GlooExchange(Ranks(rank, 3)) for rank in range(3)]
        for values in [None, b"window" * 10**5, None], ["a" * 1000, None, [2]], [None] * 3:
            assert list(threads.map(GlooExchange.gather, exchanges, values)) == [values] * 3

        waiting = threads.submit(exchanges[1].gather, None)  # for a first rank that is still reading
        assert wait_until(exchanges[1]._in_round.locked, 10) and not waiting.done()
        list(threads.map(GlooExchange.leave, exchanges, timeout=10))
        assert isinstance(waiting.exception(10), RankFailed)
    with pytest.raises(RankFailed):
        exchanges[0].gather("the rows, too late")
