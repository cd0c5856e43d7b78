"""A training loss of the user's own, with every task and model."""

import copy

import pytest
import torch
from contract_cases import CASES, Case
from rank_support import succeed_as_ranks
from support import TINY, prepare, refuse, repeatable, slow_but, succeed, table, train
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence

from runner.data.padding.collate import collate
from runner.runs.folder import RunFolder
from runner.training.loop.module import Module
from runner.training.loop.state import RunState

DEFAULT, PRETRAINED_LM = Case("classes", "gru"), Case("text", "gpt2 writer", "model.dropout=0.1")
PACKED = Case("text", "transformer", "padding=packed padding.max_length=16")
QUICK = DEFAULT, PRETRAINED_LM, PACKED
EVERY_CASE = pytest.mark.parametrize("case", slow_but(list(dict.fromkeys([*QUICK, *CASES])), *QUICK), ids=str)


def own(name):
    return f"objective._target_=own_objectives.{name}"


def steps(overrides, *objectives):
    """For the task's loss and each objective: the terms of one seeded step, and the gradients, from equal weights."""
    model = None
    for objective in ("seed=0", *objectives):
        with prepare(*overrides, objective) as prepared:
            task, window = prepared.experiment.make_task(prepared.encoding), prepared.pipeline.window(0, 0, None)
            if model is None:
                model = prepared.experiment.make_model(prepared.sizes(task)).train()
            module = Module(copy.deepcopy(model), task, prepared, RunState(), None)
            batch = collate(window.items, window.steps[0][0], window.stage.padding).tensors()
        module.seed_for(batch)
        terms, count = module.summed_losses(batch)
        (sum(terms.values()) / count).backward()
        weights = [weight for weight in module.model.parameters() if weight.grad is not None]
        gradient, start = (torch.cat([pick(w).flatten() for w in weights]) for pick in (lambda w: w.grad, torch.detach))
        yield {name: float(term.detach() / count) for name, term in terms.items()}, gradient, start


@EVERY_CASE
def test_the_tasks_loss_gives_the_default_step_and_rdrop_adds_a_gap(case, tmp_path):
    default, plain, rdrop = steps(case.overrides(tmp_path), own("plain"), "objective=rdrop")
    assert plain[0]["task"] == default[0]["loss"] and torch.equal(plain[1], default[1])
    assert 0 <= rdrop[0]["gap"] < float("inf") and rdrop[1].isfinite().all()
    assert rdrop[0]["gap"] > 0 or case not in QUICK


def test_the_objective_decides_what_every_head_learns(tmp_path):
    overrides = [*DEFAULT.overrides(tmp_path), "loss.label_smoothing=0", "model.dropout=0"]
    default, nothing, penalised, *same = steps(overrides, *map(own, ["nothing", "penalised", "by_hand", "shuffled"]))
    assert not nothing[1].any()
    torch.testing.assert_close(penalised[1], default[1] + default[2])
    for _, gradient, _ in same:
        torch.testing.assert_close(gradient, default[1], atol=1e-7, rtol=1e-3)


def test_an_objective_gets_a_language_models_logits_if_it_reads_them(tmp_path):
    default, by_hand, other = steps(PRETRAINED_LM.overrides(tmp_path), own("next_tokens_by_hand"), own("other_targets"))
    assert by_hand[0]["entropy"] == pytest.approx(default[0]["loss"]) != other[0]["loss"]
    torch.testing.assert_close(by_hand[1], default[1])


@pytest.mark.parametrize(
    ("target", "distribution"),
    [
        ("shop", lambda logits: Categorical(logits=logits)),
        ("[liked,long]", lambda logits: Bernoulli(logits=logits)),
        ("price", lambda logits: Normal(logits, 1)),
    ],
)
def test_the_divergence_is_torchs(reviews, target, distribution):
    with prepare(*table(reviews, target), *TINY) as prepared:
        task = prepared.experiment.make_task(prepared.encoding)
    logits = torch.randn(2, 5, task.num_outputs, generator=torch.Generator().manual_seed(0))
    first, second = map(distribution, logits)
    expected = (kl_divergence(first, second) + kl_divergence(second, first)) / 2
    torch.testing.assert_close(task.divergence(*logits, None), expected.view(5, -1).mean(1))


def test_progress_is_the_runs_and_a_kill_changes_nothing(tmp_path):
    copy = f"callbacks.copy={{_target_: own_copies.CopyOnce, source: '{tmp_path}/run', copy: '{tmp_path}/killed'}}"
    overrides = [*DEFAULT.overrides(tmp_path), own("clocked"), "trainer.log_every_n_steps=1", copy]
    run = train(tmp_path / "run", *overrides, "checkpoint.every_n_steps=1")
    points = [point for point in run.metrics() if "train/loss" in point]
    ends = [0] + [point["progress/epoch"] for point in points]
    for point, start, end in zip(points, ends, ends[1:], strict=False):
        assert (point["train/done"], point["train/epoch"]) == pytest.approx(((start + end) / 4, int(start)))
        terms = [point[f"train/{name}"] for name in ("task", "size", "done", "epoch")]
        assert point["train/loss"] == pytest.approx(sum(terms))
    resumed = train(tmp_path / "killed", *overrides, "checkpoint.every_n_steps=1")
    assert repeatable(resumed.metrics()) == repeatable(run.metrics())
    assert resumed.results()["weights/digest"] == run.results()["weights/digest"]


@pytest.mark.slow
@pytest.mark.parametrize("case", [DEFAULT, Case("text", "transformer", "samples.count=0")], ids=str)
def test_accumulation_and_ranks_give_the_terms_of_one_large_batch(case, tmp_path):
    overrides = [*case.overrides(tmp_path), own("smaller"), "model.dropout=0", "padding=longest", "optim=sgd"]
    ways = {
        "whole": ["padding.batch_size=64"],
        "accumulated": ["padding.batch_size=10", "trainer.accumulate_grad_batches=4"],
        "ranks": ["padding.batch_size=10", "trainer.accumulate_grad_batches=2", "trainer.devices=2"],
        "shards": ["padding.batch_size=20", "trainer.devices=2", "trainer.strategy=fsdp"],
    }
    logged = []
    for name, way in ways.items():
        command = [*overrides, *way, f"hydra.run.dir={tmp_path / name}"]
        succeed_as_ranks(2, *command) if "trainer.devices=2" in way else succeed(*command)
        points = [point for point in RunFolder(tmp_path / name).metrics() if "train/loss" in point]
        logged.append([point[key] for point in points for key in ("train/one", "train/size", "train/grad_norm")])
    assert len(logged[0]) == 6 and logged[0][0] == 1 and logged[1:] == [pytest.approx(logged[0], rel=1e-4)] * 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective.alpha=2", "no objective to set"),
        ("objective=rdrop objective.alpah=2", "objective.alpha"),
        ("objective._target_=own_code.shout", "has to be a function like"),
        (f"{own('by_hand')} loss.focal_gamma=2", "loss.focal_gamma cannot apply"),
        (f"{own('penalised')} trainer.strategy=fsdp trainer.devices=2", "only a shard"),
        (f"{own('faulty')} objective.fault=shape", "'wide' of the objective own_objectives.faulty has the shape"),
        (f"{own('faulty')} objective.fault=name", "train/lr is taken"),
        (f"{own('faulty')} objective.fault=detached", "no term that has a gradient"),
        (f"{own('faulty')} objective.fault=mean data.row_weight=price", "data.row_weight cannot apply"),
    ],
)
def test_an_objective_that_cannot_work_is_refused(reviews, tmp_path, overrides, message):
    assert message in refuse(*table(reviews), *TINY, *overrides.split(), f"hydra.run.dir={tmp_path}/run")
