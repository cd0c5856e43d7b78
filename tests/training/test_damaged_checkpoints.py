"""Only real damage to a checkpoint may lead to the advice to remove it."""

import errno

import pytest
import torch
from support import TINY, table, train

from runner.errors import RunError, UsageError
from runner.training.loop.checkpoints import load_checkpoint, load_latest


class AnyModel:
    def state_dict(self):
        return {}

    def load_state_dict(self, weights):
        pass


@pytest.fixture(scope="module")
def folder(reviews, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), *table(reviews), *TINY, "trainer.max_epochs=1", "checkpoint.keep=2")


def latest(folder):
    return load_latest(folder, lambda path: load_checkpoint(path, AnyModel()))


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("can't allocate memory"), OSError(errno.EIO, "Input/output error")], ids=repr
)
def test_a_whole_file_that_fails_to_load_is_to_be_kept(folder, monkeypatch, error):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(torch, "load", fail)
    with pytest.raises(RunError, match=f"so keep it. {type(error).__name__}"):
        latest(folder)


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_file_that_is_cut_short_is_damaged(folder, share):
    whole = folder.last_checkpoint.read_bytes()
    assert latest(folder)["global_step"]
    folder.last_checkpoint.write_bytes(whole[: int(share * len(whole))])
    try:
        with pytest.raises(UsageError, match=r"Remove the \.ckpt files"):
            latest(folder)
    finally:
        folder.last_checkpoint.write_bytes(whole)
