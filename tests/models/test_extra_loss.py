import pytest
import torch
from rank_support import succeed_as_ranks
from safetensors.torch import load_file
from support import table

from runner.runs.folder import RunFolder


@pytest.mark.slow
def test_an_extra_loss_trains_alike_sharded_or_not(reviews, tmp_path):
    settings = [*table(reviews), "model._target_=own_extra_loss.Penalised", "logger=none", "trainer=cpu"]
    settings += ["baseline.linear=false", "trainer.max_epochs=1", "padding.batch_size=8", "trainer.log_every_n_steps=1"]
    weights, extras = [], []
    for name in ("ddp", "fsdp"):
        succeed_as_ranks(2, *settings, f"trainer.strategy={name}", f"hydra.run.dir={tmp_path / name}")
        folder = RunFolder(tmp_path / name)
        weights.append(load_file(folder.model_dir / "model.safetensors"))
        extras.append([point["train/extra_loss"] for point in folder.metrics() if "train/extra_loss" in point])
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    assert extras[0][-1] < extras[0][0] and extras[1] == pytest.approx(extras[0], abs=1e-4)
