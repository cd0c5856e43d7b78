"""trainer.strategy=fsdp on two ranks on the CPU, against DDP."""

import json
import signal

import numpy as np
import pytest
import torch
from own_sharded import Awkward
from rank_support import LOOPBACK, as_ranks, assert_same_run, succeed_as_ranks
from safetensors.torch import load_file
from support import prepare, read_csv, refuse, repeatable, succeed, table
from tiny_checkpoints import fine_tuning, write_checkpoint, write_sentence_encoder
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh

from runner.errors import UsageError
from runner.models.base import Model, unpadded
from runner.runs.folder import RunFolder
from runner.training.job import Job
from runner.training.loop.checkpoints import settle_interrupted_save
from runner.training.ranks.group import Ranks
from runner.training.ranks.sharding import job as sharded_job
from runner.training.ranks.sharding.model import ShardedModel, find_blocks

QUIET = ["logger=none", "trainer=cpu", "baseline.linear=false", "trainer.log_every_n_steps=1"]
FSDP = "trainer.strategy=fsdp"


def both_ways(folder, *settings):
    for name in ("ddp", "fsdp"):
        succeed_as_ranks(2, *settings, f"trainer.strategy={name}", f"hydra.run.dir={folder / name}")
    return RunFolder(folder / "ddp"), RunFolder(folder / "fsdp")


def weights_of(folder):
    return load_file(folder.model_dir / "model.safetensors")


def assert_alike(ddp, fsdp):
    for point, wanted in zip(repeatable(fsdp.metrics()), repeatable(ddp.metrics()), strict=True):
        assert point == pytest.approx(wanted, abs=1e-4)
    for key in ("best/step", "val/loss", "test/loss", "model/parameters"):
        assert fsdp.results()[key] == pytest.approx(ddp.results()[key], abs=1e-4)
    torch.testing.assert_close(weights_of(fsdp), weights_of(ddp), atol=1e-3, rtol=0)
    for key in ("memory/weights_share", "memory/optimizer_share"):
        assert 0.5 <= fsdp.results()[key] < 0.56 and key not in ddp.results()


@pytest.fixture(scope="module")
def settings(reviews):
    """The loss is best before the last epoch, every step is clipped, and the second rank has no validation batch."""
    return [
        *table(reviews), *QUIET, "model=transformer", "model.embedding=8", "model.hidden=8", "model.layers=2",
        "model.dropout=0.1", "data.val_size=0.06", "padding.batch_size=7", "trainer.max_epochs=3", "optim.lr=0.03",
        "trainer.accumulate_grad_batches=2", "trainer.gradient_clip_val=0.05", "optim.groups={head:{lr:0.01}}",
        "monitor.metric=val/loss", "monitor.mode=max", "checkpoint.every_n_steps=1", "calibrate.temperature=true",
        "refresh.batch_transforms=[own_batch_code.disturb_ranks]",
    ]  # fmt: skip


@pytest.fixture(scope="module")
def runs(settings, tmp_path_factory):
    return both_ways(tmp_path_factory.mktemp("runs"), *settings)


def test_the_ngram_heads_train_alike_sharded_or_not(reviews, tmp_path):
    small = ["model.embedding=8", "model.hidden=8", "padding.batch_size=7", "trainer.max_epochs=2"]
    ddp, fsdp = both_ways(tmp_path, *table(reviews, "stars"), *QUIET, *small)
    torch.testing.assert_close(weights_of(fsdp), weights_of(ddp), atol=1e-3, rtol=0)
    assert weights_of(fsdp)["balance"].any() and weights_of(fsdp)["on_counts.head.weight"].abs().max() > 0.005


def test_adversarial_training_from_the_class_means_is_alike_sharded_or_not(reviews, tmp_path):
    settings = fine_tuning(reviews, write_sentence_encoder(tmp_path / "base"), "shop")
    steps = ["padding.batch_size=4", "trainer.accumulate_grad_batches=2", "optim.lr=0.001"]
    assert_alike(*both_ways(tmp_path, *settings, *QUIET[2:], *steps))


def test_a_sharded_run_trains_like_ddp_and_leaves_an_ordinary_model(runs, reviews, tmp_path):
    ddp, fsdp = runs
    assert_alike(ddp, fsdp)
    assert fsdp.results()["best/step"] < fsdp.results()["progress/steps"]
    assert min(point["train/grad_norm"] for point in fsdp.metrics()) > 0.05
    assert "2 block(s)" in (fsdp.path / "console.log").read_text()

    dcp_to_torch_save(fsdp.best_checkpoint, tmp_path / "joined.pt")
    joined = {name.removeprefix("state_dict."): value for name, value in torch.load(tmp_path / "joined.pt").items()}
    torch.testing.assert_close(joined, weights_of(fsdp), atol=0, rtol=0)

    succeed("predict", fsdp.path, reviews, "--out", tmp_path / "all.csv")
    predicted = {row["id"]: row for row in read_csv(tmp_path / "all.csv")}
    tested = read_csv(fsdp.predictions_file)
    column = list(tested[0])[-1]
    numbers = [(float(row[column]), float(predicted[row["id"]][column])) for row in tested]
    np.testing.assert_allclose(*zip(*numbers, strict=True), atol=1e-5)


def test_a_killed_run_resumes_exactly_even_if_one_shard_is_damaged(settings, runs, tmp_path):
    folder, command = RunFolder(tmp_path), [*settings, FSDP, "checkpoint.keep=3", f"hydra.run.dir={tmp_path}"]
    killed = as_ranks(2, *command, env={"DISTURB": f"all {signal.SIGKILL} 1 3"})
    assert [outcome.code for outcome in killed] == [-signal.SIGKILL] * 2
    (folder.last_checkpoint / "__1_0.distcp").write_bytes(b"cut short")
    folder.best_checkpoint.rename(tmp_path / "checkpoints" / ".best.ckpt.replaced")  # as a kill in a save leaves it

    told = succeed_as_ranks(2, *command, "checkpoint.keep=1")[0]
    assert "last.ckpt is damaged" in told.err and "Resuming at epoch 1." in told.err
    assert "of the optimizer's state" in told.out
    assert_same_run(folder, runs[1])
    assert (folder.model_dir / "model.safetensors").read_bytes() == (
        runs[1].model_dir / "model.safetensors"
    ).read_bytes()
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["best.ckpt", "encoding"]


def test_a_folder_that_was_replaced_does_not_come_back(tmp_path):
    for name in ("best.ckpt", ".best.ckpt.replaced"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "rank-0.pt").write_text(name)
    settle_interrupted_save(tmp_path / "best.ckpt")
    assert [file.read_text() for file in tmp_path.glob("*/*")] == ["best.ckpt"]


def test_the_model_gets_its_batchs_position_and_fsdp_does_not_search_it(monkeypatch):
    class Noting(Model):
        def forward(self, batch):
            self.position = batch.position
            return self.embedding(batch.fields["text"].values)

    model, batch = Noting(), unpadded("text", torch.zeros(1, 2, dtype=torch.long))
    model.embedding, batch.position = torch.nn.Embedding(2, 2), []
    batch.position.append(batch.position)  # a search of it has no end
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        ShardedModel(model, [], init_device_mesh("cpu", (1,)), Ranks())
        model(batch).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert model.position is batch.position


def awkward(reviews):
    return [
        *table(reviews), *QUIET, "model._target_=own_sharded.Awkward", "padding.batch_size=16", "trainer.max_epochs=1",
        "padding.eval.batch_size=7",
    ]  # fmt: skip


@pytest.mark.slow
def test_buffers_unused_weights_and_unequal_calls_in_evaluation_are_as_under_ddp(reviews, tmp_path):
    sgd = [
        "optim=sgd",
        "optim.weight_decay=0.1",
        "trainer.gradient_clip_algorithm=value",
        "trainer.gradient_clip_val=0.1",
    ]
    ddp, fsdp = both_ways(tmp_path, *awkward(reviews), *sgd)
    assert_alike(ddp, fsdp)
    assert weights_of(fsdp)["network.shift"].any() and "2 block(s)" in (fsdp.path / "console.log").read_text()


@pytest.mark.slow
def test_lora_on_tied_embeddings_trains_and_writes_like_ddp(reviews, tmp_path):
    checkpoint = write_checkpoint(
        tmp_path / "llama", "llama", "AutoModelForCausalLM", num_hidden_layers=2, tie_word_embeddings=True
    )
    data = ["data=seq2seq", f"data.path={reviews}", "data.text=review", "data.target=title", "data.limit=50"]
    model = ["model=pretrained", f"model.name={checkpoint}", "model.lora.rank=2", "model.gradient_checkpointing=true"]
    more = ["padding.max_length=48", "padding.batch_size=8", "trainer.max_epochs=1", "optim.lr=0.01"]
    ddp, fsdp = both_ways(tmp_path, *data, *model, *more, *QUIET, "generate.max_length=4")
    assert_alike(ddp, fsdp)
    written = [(folder.path / "outputs.jsonl").read_text() for folder in (ddp, fsdp)]
    assert written[0] == written[1] and any(json.loads(line)["output"] for line in written[0].splitlines())
    names = FileSystemReader(fsdp.last_checkpoint).read_metadata().state_dict_metadata
    stored = [name for name in names if name.startswith("state_dict.")]
    assert stored and all("lora_" in name for name in stored)
    succeed("export", fsdp.path, "--out", tmp_path / "export")


@pytest.mark.parametrize(
    ("override", "told"),
    [("+model.skips=true", "nn.ModuleDict"), ("optim.optimizer=own_sharded.ByColumn", "each number of a weight")],
)
def test_what_only_two_ranks_can_show_is_refused_before_the_first_step(reviews, tmp_path, override, told):
    first, second = as_ranks(2, *awkward(reviews), FSDP, override, f"hydra.run.dir={tmp_path}")
    assert (first.code, second.code) == (2, 2) and told in first.err
    assert not RunFolder(tmp_path).metrics()


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("trainer.devices=1", "trainer.devices=2"),
        ("trainer.precision=16-mixed", "no loss scaler"),
        ("trainer.compile=true", "trainer.compile=false"),
    ],
)
def test_settings_that_cannot_be_sharded_are_refused(reviews, tmp_path, override, told):
    assert told in refuse(*table(reviews), *QUIET, FSDP, override, f"hydra.run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_averaged_weights_are_refused(reviews):
    with prepare(*table(reviews), "callbacks=ema") as prepared, pytest.raises(UsageError, match="EMAWeightAveraging"):
        sharded_job._check_callbacks(prepared.experiment.make_callbacks())


@pytest.mark.parametrize(
    ("part", "told"),
    [
        (torch.nn.Parameter(torch.tensor(1.0)), "extra, a scalar"),
        (torch.nn.Embedding(2, 2, sparse=True), "extra, an embedding"),
        (torch.nn.Linear(2, 2, dtype=torch.bfloat16), "torch.bfloat16 and torch.float32"),
    ],
)
def test_weights_that_cannot_be_sharded_are_refused(part, told):
    model = Awkward(5, 1)
    model.extra = part
    with pytest.raises(UsageError, match=told):
        sharded_job._check_model(model, [])


def test_layerdrop_is_refused_and_the_fix_works(reviews, tmp_path):
    checkpoint = write_checkpoint(tmp_path, layerdrop=0.1)
    settings = [*table(reviews), "model=pretrained", f"model.name={checkpoint}", "padding.max_length=16"]
    with prepare(*settings) as prepared, pytest.raises(UsageError, match=r"layerdrop=0.1.*model.dropout=0"):
        sharded_job._check_model(Job(prepared, Ranks()).model, [])
    with prepare(*settings, "model.dropout=0") as prepared:
        model = Job(prepared, Ranks()).model
        blocks = find_blocks(model, next(prepared.test.batches()).tensors())
    sharded_job._check_model(model, blocks)
    assert blocks == list(model.network.bert.encoder.layer)


def test_blocks_that_are_gathered_in_bf16_train_about_like_ddp(reviews, tmp_path):
    small = ["model=transformer", "model.embedding=8", "model.hidden=8", "trainer.max_epochs=1", "padding.batch_size=7"]
    ddp, fsdp = both_ways(tmp_path, *table(reviews), *QUIET, *small, "trainer.precision=bf16-mixed")
    assert fsdp.results()["test/loss"] == pytest.approx(ddp.results()["test/loss"], abs=0.02)
    assert {weight.dtype for weight in weights_of(fsdp).values()} == {torch.float32}
