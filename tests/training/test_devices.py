"""What the GPU path rests on, checked without a GPU."""

import copy
import gc

import pytest
import torch
from device_support import SEEN, AfterFit, Packing
from support import TINY, prepare, refuse, slow_but, succeed, table, train
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import runner
from runner.errors import UsageError
from runner.models.base import unpadded
from runner.models.precision import keep_rnns_out_of_float16
from runner.models.user_model import UserModel
from runner.runs.folder import RunFolder
from runner.training.devices import choose_device
from runner.training.job import Job
from runner.training.loop.datamodule import DataModule
from runner.training.loop.module import Module
from runner.training.memory import reset_peaks
from runner.training.ranks.group import Ranks
from runner.training.settings import TrainerSettings


def watched(reviews):
    SEEN.clear()
    return [
        *table(reviews),
        "model._target_=device_support.Watched",
        "logger=none",
        "trainer=cpu",
        "trainer.max_epochs=2",
        "padding.batch_size=8",
    ]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize(
    "asked",
    [["trainer=gpu"], ["trainer=ddp"], ["trainer=gpu", "trainer.devices=2"], ["-m", "trainer=cpu,gpu"]],
    ids=str,
)
def test_asking_for_a_gpu_that_is_not_there_exits_2(reviews, tmp_path, monkeypatch, asked):
    monkeypatch.chdir(tmp_path)
    assert "GPU" in refuse(*table(reviews), "logger=none", *asked)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("fast_bf16", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_a_gpu_is_taken_with_no_flag_and_bf16_where_it_is_fast(monkeypatch, fast_bf16, precision):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: fast_bf16)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    assert choose_device(TrainerSettings()) == ("cuda", precision)
    assert choose_device(TrainerSettings(accelerator="cpu")) == ("cpu", "32-true")
    assert TrainerSettings(devices="auto", accumulate_grad_batches=2).batches_a_step == 8


def test_a_run_says_that_it_goes_on_on_another_device(reviews, tmp_path):
    folder = train(tmp_path, *watched(reviews), "trainer.max_epochs=0")
    folder.write_results(folder.results() | {"status": "interrupted", "device": "cuda", "precision": "bf16-mixed"})
    assert "device cpu in place of cuda, precision 32-true in place of bf16-mixed" in succeed("resume", tmp_path).err
    assert folder.results()["resume/exact"] is False


def test_under_bf16_the_model_runs_in_it_and_the_losses_in_float32(reviews, tmp_path):
    train(tmp_path, *watched(reviews), "trainer.precision=bf16-mixed", "data.task=device_support.WatchedBinary")
    assert {each["dtype"] for each in SEEN if each.get("training")} == {torch.bfloat16}
    assert {each["loss_dtype"] for each in SEEN if "loss_dtype" in each} == {torch.float32}


@pytest.mark.parametrize("model", slow_but(["gru", "lstm", "transformer"], "gru"))
def test_bf16_trains_nearly_like_float32(reviews, tmp_path, model):
    settings = [
        *table(reviews),
        *TINY,
        f"model={model}",
        "model.dropout=0",
        "trainer.max_epochs=1",
        "padding.batch_size=16",
    ]
    full, mixed = (
        train(tmp_path / each, *settings, f"trainer.precision={each}").results() for each in ("32-true", "bf16-mixed")
    )
    assert mixed["test/loss"] != full["test/loss"] == pytest.approx(mixed["test/loss"], abs=0.02)


class NoBlockingCopies(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function is not torch.Tensor.new_tensor or args[0].is_cpu, "new_tensor waits for a GPU"
        return function(*args, **(kwargs or {}))


class OnOneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {
            each.device.type for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor) and each.dim()
        }
        assert len(devices) < 2, f"{function} mixes devices"
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "more",
    [
        ["model=gru", "padding.side=left", "model.pooling=[mean,max,last]", "data.class_weights=balanced"],
        ["model=lstm", "data.target=price", "data.text=[review,title]", "data.categorical=shop", "data.numeric=weight"],
        ["model=transformer", "data.target=stars", "data.class_weights=balanced"],
        ["model=transformer", "data.target=[liked,long]", "padding.mask=false"],
        ["model=transformer", "data.target=null", "data.task=language_model", "padding=packed"],
    ],
    ids=["binary", "regression", "multiclass", "multilabel", "packed"],
)
def test_a_step_stays_on_its_device_and_never_reads_a_value_back(reviews, more):
    """Tensors on the meta device have no values, so whatever would make the host wait for a GPU raises here.

    Finding n-grams does, so this holds only for a tokenizer without them.
    """
    transforms = (
        "refresh.batch_transforms=[runner.data.transforms.batches.mask_tokens,runner.data.transforms.batches.mask_span]"
    )
    with prepare(
        *table(reviews),
        "tokenizer=word",
        *TINY,
        "padding.max_length=4",
        "trainer.accumulate_grad_batches=2",
        transforms,
        *more,
    ) as prepared:
        job = Job(prepared, Ranks())
        module, data = (
            Module(job.model, job.task, prepared, job.state, job.ranks).to("meta"),
            DataModule(prepared, job.state, job.ranks),
        )
        data.start()
        batch = data.transfer_batch_to_device(next(iter(data.train_dataloader())), module.device, 0)
        data.close()
        with OnOneDevice(), NoBlockingCopies():
            module.training_step(data.on_after_batch_transfer(batch, 0), 0).backward()
            module.on_before_optimizer_step(None)
    assert {each.grad.device.type for each in job.model.parameters()} == {"meta"}


def test_the_largest_batch_comes_first_and_changes_nothing(reviews, tmp_path, monkeypatch):
    settings = [*watched(reviews), "+model.normalised=true"]
    probed = train(tmp_path / "probed", *settings)
    sizes = [height * width for height, width in (each["shape"] for each in SEEN if each["training"])]
    assert sizes[0] == max(sizes) > min(sizes) and len(sizes) == probed.results()["progress/steps"] + 1
    monkeypatch.setattr("runner.training.job.probe", lambda *arguments: None)
    assert train(tmp_path / "plain", *settings).results()["weights/digest"] == probed.results()["weights/digest"]


@pytest.mark.parametrize(
    ("more", "told"),
    [
        (["+model.room=200"], "training batch of shape review [8, 32]. Lower padding.batch_size (now 8)"),
        (["+model.room=300", "refresh.stages=[{epoch:1,padding:{option:fixed,max_length:50,batch_tokens:400}}]"],
         "[8, 50], in the stage of refresh.stages that starts at epoch 1. Lower padding.batch_tokens (now 400)"),
        (["+model.room=300", "padding.eval.batch_size=64"], "Lower padding.eval.batch_size (now 64)"),
    ],
    ids=["training", "later-stage", "evaluation"],
)  # fmt: skip
def test_a_batch_that_does_not_fit_is_named_before_the_first_step(reviews, tmp_path, more, told):
    message = refuse(*watched(reviews), "tokenizer=word", *more, f"hydra.run.dir={tmp_path}")
    assert "Out of memory" in message and told in message
    assert (RunFolder(tmp_path).results()["status"], RunFolder(tmp_path).results()["progress/steps"]) == ("failed", 0)


def test_compiling_makes_few_graphs_for_many_widths_and_the_same_model(reviews, tmp_path, monkeypatch):
    graphs, compile_ = [], torch.compile

    def count(graph, inputs):  # in place of Inductor, which takes a minute
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=count, **options))
    settings = [
        *table(reviews),
        "tokenizer=word",  # the number of n-grams depends on the values in a batch, which breaks the graph
        *TINY,
        "model=transformer",
        "model.layers=1",
        "trainer.max_epochs=1",
        "padding.batch_size=6",
    ]
    eager, compiled = (
        train(tmp_path / each, *settings, f"trainer.compile={each}").results() for each in ("false", "true")
    )
    assert 1 <= len(graphs) <= 2 and compiled["progress/steps"] == 16
    assert compiled["test/loss"] == pytest.approx(eager["test/loss"], abs=1e-5)


def test_a_card_that_torch_has_no_kernels_for_is_refused(monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nFor debugging, ...")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(UsageError, match="on the device. Install a build of torch for this card, or set trainer=cpu"):
        choose_device(TrainerSettings())


@pytest.mark.parametrize("model", ["model=lstm", "model._target_=device_support.Packing"])
def test_rnns_leave_autocast_under_bf16_on_a_gpu(reviews, model):
    """The CPU's autocast stands in for the GPU's. The model is a deep copy, as callbacks that average weights make."""
    with prepare(*table(reviews), "tokenizer=word", model) as prepared:
        original, batch = Job(prepared, Ranks()).model, next(prepared.test.batches()).tensors()
    keep_rnns_out_of_float16(original, "cuda", "bf16-mixed")
    copied, types = copy.deepcopy(original), set()
    layers = [layer for layer in copied.modules() if isinstance(layer, torch.nn.LSTM)]
    for layer in layers:
        layer.register_forward_hook(lambda layer, inputs, outputs: types.add(outputs[1][0].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        logits = copied(batch)
    logits.sum().backward()
    assert (types, logits.dtype) == ({torch.float32}, torch.bfloat16)
    assert all(layer.weight_ih_l0.grad is not None for layer in layers)


@pytest.mark.parametrize("setting", [("cpu", "bf16-mixed"), ("cuda", "16-mixed")], ids=str)
def test_rnns_are_left_alone_on_a_cpu_and_under_a_loss_scaler(setting):
    model = Packing(5, 1)
    keep_rnns_out_of_float16(model, *setting)
    assert model.lstm.forward.__func__ is torch.nn.LSTM.forward


@pytest.mark.parametrize(("layer", "device"), [(torch.nn.GRU, "cpu"), (torch.nn.Linear, "meta")])
def test_a_model_with_an_rnn_gets_its_lengths_on_the_cpu(monkeypatch, layer, device):
    class Own(torch.nn.Sequential):
        def forward(self, input_ids, sizes):
            return input_ids.device.type, sizes.device.type

    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.empty_like(tensor, device="cpu"))
    batch = unpadded("text", torch.ones(2, 3, dtype=torch.long, device="meta"))
    assert UserModel(Own(layer(2, 2)), {"sizes": "lengths"})(batch) == ("meta", device)


def test_sgd_keeps_a_sound_momentum_when_the_scaler_skips_the_first_step(reviews, monkeypatch):
    monkeypatch.setattr("runner.training.job.choose_device", lambda settings: ("cuda", "16-mixed"))
    monkeypatch.setattr("runner.training.job.move_for_checks", lambda model, device: None)
    sgd = ["optim.optimizer=torch.optim.SGD", "optim.arguments={momentum:0.9}", "optim.weight_decay=0"]
    with prepare(*table(reviews), *TINY, *sgd, "trainer.precision=16-mixed") as prepared:
        job = Job(prepared, Ranks())
        optimizer = Module(job.model, job.task, prepared, job.state, job.ranks).configure_optimizers()
    weight, scaler = next(job.model.parameters()), torch.amp.GradScaler("cpu")
    for slope in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()
        assert bool(optimizer.state) == (slope == 1)
    assert (optimizer.state[weight]["momentum_buffer"] == 1).all()


def test_a_run_probes_with_gradients_avoids_cudnn_attention_and_copies_nothing_back(reviews, tmp_path, monkeypatch):
    moved = []
    monkeypatch.setattr(Module, "cpu", lambda module: moved.append("weights"))
    monkeypatch.setattr(
        "pytorch_lightning.strategies.strategy._optimizers_to_device",
        lambda optimizers, device: moved.extend("optimizer" for each in optimizers if each.state),
    )
    runner.train([*watched(reviews), f"hydra.run.dir={tmp_path}"], callbacks=[AfterFit()])
    steps = [each for each in SEEN if each.get("training")]
    assert steps[0]["has_gradients"] and steps[2]["has_gradients"]  # the probe, and the second step
    assert not any(each["cudnn_attention"] for each in steps) and torch.backends.cuda.cudnn_sdp_enabled()
    assert not moved and {"after_fit": [{"cpu"}, {"cpu"}]} in SEEN


def test_a_finished_model_is_freed_before_the_next_job_on_a_gpu(reviews, tmp_path, monkeypatch):
    gc.disable()
    try:
        train(tmp_path, *watched(reviews), "trainer.max_epochs=1")
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
        reset_peaks()
        assert SEEN[-1]["model"]() is None
    finally:
        gc.enable()


def test_a_loaded_model_goes_to_the_device_that_was_found(reviews, tmp_path, monkeypatch):
    folder = train(tmp_path, *table(reviews), *TINY, "trainer.max_epochs=0", "trainer.precision=bf16-mixed")
    monkeypatch.setattr("runner.models.precision.find_device", lambda name: torch.device("meta"))
    predictor = runner.load(folder.path)
    assert {weight.device.type for weight in predictor.model.parameters()} == {"meta"}
    assert predictor.precision == "bf16-mixed"
