"""`make test-gpu`. These have never run on a GPU: a failure may be the test's as well as the product's."""

import signal

import numpy as np
import pytest
import torch
from device_support import SEEN, AfterFit
from rank_support import assert_same_run
from support import launch, read_csv, succeed, table, train

import runner
from runner.runs.folder import RunFolder
from runner.training.devices import choose_device
from runner.training.settings import TrainerSettings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA GPU")
MODELS = pytest.mark.parametrize("model", ["model=gru", "model=lstm", "model=transformer", "tokenizer=backoff"])


@pytest.fixture(autouse=True)
def plain_float32(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read once, before any test asks for determinism
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield
    torch.use_deterministic_algorithms(False)


def brief(reviews, *more):
    small = ["model.embedding=16", "model.hidden=16", "model.dropout=0", "padding.batch_size=8"]
    return [*table(reviews), *small, "logger=none", "trainer.max_epochs=2", *more]


def probabilities(folder):
    return np.array(
        [[float(cell) for name, cell in row.items() if name != "id"] for row in read_csv(folder.predictions_file)]
    )


@MODELS
def test_the_gpu_predicts_like_the_cpu(reviews, tmp_path, model):
    cpu = train(tmp_path / "cpu", *brief(reviews, model, "trainer=cpu"))
    gpu = train(tmp_path / "gpu", *brief(reviews, model, "trainer.precision=32"))
    assert gpu.results()["device"] == "cuda" and gpu.results()["memory/gpu_peak_mb"] > 0
    np.testing.assert_allclose(probabilities(gpu), probabilities(cpu), atol=1e-3)


@MODELS
def test_bf16_is_the_default_and_stays_close(reviews, tmp_path, model):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no fast bf16")
    full = train(tmp_path / "full", *brief(reviews, model, "trainer.precision=32"))
    mixed = train(tmp_path / "mixed", *brief(reviews, model))
    assert mixed.results()["precision"] == "bf16-mixed"
    np.testing.assert_allclose(probabilities(mixed), probabilities(full), atol=0.05)


@pytest.mark.parametrize("more", ["model=gru", "model=transformer", "tokenizer=backoff", "trainer.precision=16-mixed"])
def test_a_deterministic_run_resumes_exactly(reviews, tmp_path, more):
    settings = brief(reviews, more, "model.dropout=0.3", "trainer.deterministic=true", "checkpoint.every_n_steps=2")
    settings.append("refresh.batch_transforms=[own_batch_code.send_signal]")
    whole = train(tmp_path / "whole", *settings)
    assert launch(*settings, f"hydra.run.dir={tmp_path / 'parts'}", env={"STOP_AT": "9 1 4"}).code == -signal.SIGKILL
    succeed("resume", tmp_path / "parts")
    assert_same_run(RunFolder(tmp_path / "parts"), whole)


def test_gpu_memory_is_flat_over_50_refreshes(reviews, tmp_path):
    transforms = "refresh.batch_transforms=[runner.data.transforms.batches.mask_tokens]"
    settings = brief(
        reviews, "refresh=augment", transforms, "padding=fixed", "padding.max_length=32", "trainer.max_epochs=50"
    )
    peaks = [point["memory/gpu_peak_mb"] for point in train(tmp_path, *settings).metrics() if "val/loss" in point]
    assert len(peaks) == 50 and peaks[-1] - peaks[4] < 0.05  # keeping each epoch's token ids alone would add 1 MB


@MODELS
def test_a_step_that_logs_nothing_does_not_wait_for_the_gpu(reviews, tmp_path, model):
    masks = "runner.data.transforms.batches.mask_tokens,runner.data.transforms.batches.mask_span"
    transforms = f"refresh.batch_transforms=[own_batch_code.forbid_waiting,{masks}]"
    try:
        train(tmp_path, *brief(reviews, model, "data.class_weights=balanced", transforms))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="torch sees fewer than two CUDA GPUs")
def test_two_gpus_train_like_one_that_accumulates(reviews, tmp_path):
    settings = brief(reviews, "trainer=gpu", "trainer.precision=32")
    two = train(tmp_path / "two", *settings, "trainer.devices=2")
    one = train(tmp_path / "one", *settings, "trainer.accumulate_grad_batches=2")
    np.testing.assert_allclose(probabilities(two), probabilities(one), atol=1e-3)


def own(reviews, model, *more):
    SEEN.clear()
    return [*table(reviews), f"model._target_=device_support.{model}", "logger=none", "padding.batch_size=8", *more]


def test_the_installed_torch_has_kernels_for_this_card():
    assert choose_device(TrainerSettings())[0] == "cuda"


def test_an_own_rnn_can_pack_its_rows_and_runs_in_float32_under_bf16(reviews, tmp_path):
    train(tmp_path, *own(reviews, "Packing", "trainer.precision=bf16-mixed", "trainer.max_epochs=1"))
    assert {each["rnn_dtype"] for each in SEEN} == {torch.float32}


def test_sgd_with_momentum_in_float16_ends_like_float32(reviews, tmp_path):
    settings = brief(reviews, "optim.optimizer=torch.optim.SGD", "optim.arguments={momentum:0.9}")
    full = train(tmp_path / "full", *settings, "trainer.precision=32")
    half = train(tmp_path / "half", *settings, "trainer.precision=16-mixed")
    np.testing.assert_allclose(probabilities(half), probabilities(full), atol=0.05)


def test_a_run_probes_with_gradients_avoids_cudnn_attention_and_stays_on_the_gpu(reviews, tmp_path):
    runner.train(own(reviews, "Watched", "trainer.max_epochs=1", f"hydra.run.dir={tmp_path}"), callbacks=[AfterFit()])
    steps = [each for each in SEEN if each.get("training")]
    assert steps[0]["has_gradients"] and SEEN[0]["device"] == "cuda"  # the very first check too
    assert not any(each["cudnn_attention"] for each in steps) and torch.backends.cuda.cudnn_sdp_enabled()
    assert {"after_fit": [{"cuda"}, {"cuda"}]} in SEEN
    assert steps[0]["model"]() is None


def test_a_job_does_not_share_the_gpu_with_the_one_before(reviews, tmp_path):
    settings = brief(reviews, "model.hidden=1024")
    first, second = (train(tmp_path / name, *settings).results()["memory/gpu_peak_mb"] for name in ("a", "b"))
    assert second < first + 5  # the weights alone take over 20 MB


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="torch sees fewer than two CUDA GPUs")
@MODELS
def test_two_gpus_that_shard_the_model_train_like_ddp(reviews, tmp_path, model):
    settings = brief(reviews, model, "trainer=gpu", "trainer.precision=32", "trainer.devices=2")
    ddp, fsdp = (train(tmp_path / name, *settings, f"trainer.strategy={name}") for name in ("ddp", "fsdp"))
    np.testing.assert_allclose(probabilities(fsdp), probabilities(ddp), atol=1e-3)
    assert fsdp.results()["memory/weights_share"] < 0.55 and fsdp.results()["memory/optimizer_share"] < 0.55


def test_predict_and_evaluate_take_the_gpu_and_the_precision_of_the_test(reviews, tmp_path):
    folder = train(tmp_path / "run", *own(reviews, "Watched", "trainer.precision=16-mixed", "trainer.max_epochs=1"))
    for command in ("predict", "evaluate"):
        for device, dtype in (([], torch.float16), (["--device", "cpu"], torch.float32)):  # a CPU has no 16-mixed
            SEEN.clear()
            succeed(command, folder.path, reviews, "--trust-code", *device)
            assert SEEN[-1]["dtype"] == dtype
