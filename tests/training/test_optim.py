import pytest
import safetensors.torch
import torch
import transformers
from support import TINY, refuse, run, succeed, table, train

from runner.runs.folder import RunFolder

STEPS = 12  # 96 training rows in batches of 16, for two epochs


@pytest.fixture
def base(reviews):
    return [*table(reviews), "logger=none", "trainer=cpu", "padding.batch_size=16", "trainer.max_epochs=2"]


@pytest.fixture
def gru(base):
    return [*base, *TINY, "optim.lr=0.1", "trainer.log_every_n_steps=1"]


def weights(folder):
    return safetensors.torch.load_file(folder.model_dir / "model.safetensors")


def logged(folder, key="train/lr"):
    return [point[key] for point in folder.metrics() if key in point]


@pytest.mark.parametrize("how", [["optim.groups.embedding.lr=0"], ["optim.optimizer=own_optim.HeadOnly"]])
def test_a_group_at_a_rate_of_0_does_not_train(base, tmp_path, how):
    base += ["model._target_=own_models.Bag", "optim.weight_decay=0"]
    start = weights(train(tmp_path / "start", *base, "trainer.max_epochs=0"))
    folder = train(tmp_path / "end", *base, *how)
    changed = {name for name, tensor in weights(folder).items() if not torch.equal(tensor, start[name])}
    assert changed == {"network.head.weight", "network.head.bias"}
    assert ("code/own_optim" in folder.results()) == ("HeadOnly" in how[0])


def test_each_group_follows_the_schedule_from_its_own_rate(gru, tmp_path):
    monitor = "callbacks.lr={_target_: pytorch_lightning.callbacks.LearningRateMonitor, logging_interval: step}"
    folder = train(tmp_path, *gru, "optim.groups.head.lr=0.5", monitor)
    assert logged(folder, "lr-AdamW/default") == pytest.approx(logged(folder)) and len(logged(folder)) == STEPS
    assert logged(folder, "lr-AdamW/head") == pytest.approx([5 * rate for rate in logged(folder)])


def test_warmup_steps_and_an_own_function(gru, tmp_path):
    rates = logged(train(tmp_path / "steps", *gru, "optim.warmup_steps=4", "optim.decay=none"))
    assert rates == pytest.approx([0.0125, 0.0375, 0.0625, 0.0875] + [0.1] * 8)
    folder = train(tmp_path / "own", *gru, "optim.schedule={_target_: own_optim.halfway, low: 0.5}")
    assert logged(folder) == pytest.approx([0.1] * 6 + [0.05] * 6) and "code/own_optim" in folder.results()


@pytest.mark.parametrize(
    ("schedule", "make"),
    [
        (
            "{_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 0.2, total_steps: 12}",
            lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, 12),
        ),
        (
            "{_target_: transformers.get_cosine_schedule_with_warmup, num_warmup_steps: 2, num_training_steps: 12}",
            lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 2, 12),
        ),
        (
            "{_target_: torch.optim.lr_scheduler.ChainedScheduler, schedulers: "
            "[{_target_: torch.optim.lr_scheduler.ExponentialLR, gamma: 0.9}]}",
            lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        ),
    ],
    ids=["torch", "transformers", "nested"],
)
def test_a_stock_scheduler_gives_a_plain_loops_rates_and_resumes_exactly(gru, tmp_path, schedule, make):
    optimizer, expected = torch.optim.AdamW([torch.zeros(1, requires_grad=True)], lr=0.1), []
    scheduler = make(optimizer)
    for _ in range(STEPS):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    whole = train(tmp_path / "whole", *gru, f"optim.schedule={schedule}")
    assert logged(whole) == pytest.approx(expected)

    stop = f"callbacks.stop={{_target_: own_optim.StopOnce, marker: '{tmp_path}/marker'}}"
    assert run(*gru, f"optim.schedule={schedule}", stop, f"hydra.run.dir={tmp_path}/cut").code == 143
    succeed("resume", tmp_path / "cut")
    assert RunFolder(tmp_path / "cut").results()["weights/digest"] == whole.results()["weights/digest"]


def test_max_tokens_ends_the_run_and_its_schedule(gru, tmp_path):
    folder = train(tmp_path, *gru, "trainer.max_epochs=50", "trainer.max_tokens=2500", "optim.warmup=0")
    tokens = logged(folder, "train/tokens")
    assert tokens[-2] < 2500 <= tokens[-1]
    middles = [(before + min(after, 2500)) / 2 for before, after in zip([0, *tokens], tokens, strict=False)]
    assert logged(folder) == pytest.approx([0.1 * (1 - middle / 2500) for middle in middles])


def test_the_schedule_follows_max_time_and_says_so(gru, tmp_path):
    outcome = succeed(*gru, "trainer.max_epochs=100000", "trainer.max_time=00:00:00:02", f"hydra.run.dir={tmp_path}")
    rates = logged(RunFolder(tmp_path))
    assert "follows trainer.max_time" in outcome.err and rates[-1] < max(rates) and max(rates) > 0.01


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_extra_loss_of_squared_weights_is_weight_decay(base, tmp_path, accumulate):
    base += ["optim=sgd", "trainer.gradient_clip_val=null", f"trainer.accumulate_grad_batches={accumulate}"]
    extra = train(tmp_path / "extra", *base, "model._target_=own_optim.Regularised")
    decay = "optim.groups.decayed={match: head.weight, weight_decay: 2.0}"
    plain = train(tmp_path / "plain", *base, "model._target_=own_models.Bag", decay)
    torch.testing.assert_close(weights(extra), weights(plain))
    assert extra.results()["test/loss"] == pytest.approx(plain.results()["test/loss"], abs=1e-6)
    assert logged(extra, "train/loss") == pytest.approx(logged(plain, "train/loss"), abs=1e-6)
    assert logged(extra, "train/extra_loss") and not logged(plain, "train/extra_loss")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model._target_=own_optim.OwnLoss"], "defines `loss`"),
        (["model._target_=own_optim.OwnStep"], "runner.datamodule"),
        (["model._target_=own_optim.ReturnsLoss"], "returns a `loss`"),
        (["optim.groups.haed.lr=0.1"], "Did you mean 'head'"),
        (["optim.warmup=0.2", "optim.warmup_steps=3"], "Set only one"),
        (["optim.schedule=own_optim.halfway", "optim.decay=cosine"], "optim.decay cannot apply"),
        (["optim.schedule=torch.optim.lr_scheduler.ReduceLROnPlateau"], "needs a validation score"),
    ],
)
def test_what_would_be_ignored_is_refused(base, tmp_path, overrides, words):
    assert words in refuse(*base, *overrides, f"hydra.run.dir={tmp_path}")
