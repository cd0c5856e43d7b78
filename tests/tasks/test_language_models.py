import json
import math
import random
import signal

import pytest
import torch
from forks import forked
from support import hub_model, inspect, prepare, read_csv, refuse, repeatable, slow_but, succeed, train

QUIET = ["logger=none", "trainer=cpu"]
SMALL = [*QUIET, "model.hidden=16", "model.layers=1", "tokenizer=word", "padding.max_length=24"]
STRATEGIES = [
    ["padding=fixed"],
    ["padding=longest"],
    ["padding=longest", "padding.side=left"],
    ["padding=bucketed"],
    ["padding=packed"],
]


def sentences(count, seed):
    rng = random.Random(seed)
    return [
        " ".join(f"w{(start + n) % 50}" for n in range(rng.randint(2, 40))) + f" r{row}"
        for row, start in enumerate(rng.choices(range(50), k=count))
    ]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Two sources whose columns differ."""
    folder = tmp_path_factory.mktemp("mixture")
    rows = [{"text": text, "url": n, **({"late": [n]} if n > 90 else {})} for n, text in enumerate(sentences(120, 0))]
    (folder / "c4.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "wiki.txt").write_text("\n \n".join(sentences(60, 1)))
    return [
        "data=web_mix",
        f"data.sources.c4.path={folder / 'c4.jsonl'}",
        f"data.sources.wikitext.path={folder / 'wiki.txt'}",
    ]


def real_mixture(real_data):
    paths = {"c4": real_data / "c4" / "c4_en_sample.jsonl", "wikitext": real_data / "wikitext2"}
    return ["data=web_mix", *(f"data.sources.{name}.path={path}" for name, path in paths.items())]


@pytest.mark.parametrize(
    "model",
    slow_but(
        [["model=gru"], ["model=lstm"], ["model=transformer", "padding=packed"]],
        ["model=transformer", "padding=packed"],
    ),
    ids=str,
)
def test_a_mixture_trains_in_its_shares_and_is_scored_by_source(mixture, tmp_path, model):
    folder = train(tmp_path, *mixture, *SMALL, *model, "trainer.max_epochs=6", "optim.lr=0.05")
    results = folder.results()
    assert results["test/perplexity"] < 10  # 50 for a model that knows only which words there are
    assert results["source/c4/share"] == pytest.approx(0.7, abs=0.01)
    total = sum(results[f"test/loss/{name}"] * results[f"test/tokens/{name}"] for name in ("c4", "wikitext"))
    assert results["test/perplexity"] == pytest.approx(math.exp(total / results["test/tokens"]))
    assert len(read_csv(tmp_path / "samples.csv")) == 4
    samples = [succeed("predict", tmp_path, "--samples", "3", "--seed", seed).out for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2] and len(samples[0].splitlines()) == 3


def test_a_stage_changes_the_weights(mixture, tmp_path):
    stage = "refresh.stages=[{epoch:1,data:{sources:{c4:{weight:0}}}}]"
    results = train(tmp_path, *mixture, *SMALL, stage, "data.epoch_rows=100", "trainer.max_epochs=2").results()
    assert (results["source/c4/rows"], results["source/wikitext/rows"]) == (70, 130)


def test_every_strategy_scores_the_same_tokens_alike(mixture, tmp_path):
    runs = [
        train(tmp_path / str(n), *mixture, *SMALL, *each, "trainer.max_epochs=0").results()
        for n, each in enumerate(STRATEGIES)
    ]
    assert len({each["test/tokens"] for each in runs}) == 1
    assert [each["test/loss"] for each in runs] == pytest.approx([runs[0]["test/loss"]] * len(runs), abs=1e-5)


def test_a_recurrent_model_is_refused_packed_rows(mixture, tmp_path):
    assert "cannot take packed rows" in refuse(
        *mixture, *SMALL, "model=gru", "padding=packed", f"hydra.run.dir={tmp_path}"
    )


@pytest.mark.slow
def test_gpt2_scores_like_a_plain_loop_under_every_strategy(real_data, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, length = hub_model("distilbert/distilgpt2"), 32
    lines = [
        line for line in (real_data / "wikitext2" / "wiki.test.raw.txt").read_text().splitlines() if 9 < len(line) < 300
    ]
    for split, part in [("train", lines[:4]), ("validation", lines[4:5]), ("test", lines[5:13])]:
        (tmp_path / f"{split}.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in part))
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).eval()
    total = count = 0
    with torch.no_grad():
        for text in lines[5:13]:
            ids = torch.tensor([tokenizer.bos_token_id, *tokenizer(text).input_ids, tokenizer.eos_token_id])
            for piece in (ids[start : start + length + 1] for start in range(0, len(ids) - 1, length)):
                total += float(
                    torch.nn.functional.cross_entropy(model(piece[None, :-1]).logits[0], piece[1:], reduction="sum")
                )
                count += len(piece) - 1
    del model

    from runner.training.job import Job
    from runner.training.ranks.group import Ranks

    settings = [
        "data=text",
        f"data.path={tmp_path}",
        *QUIET,
        "model=pretrained",
        f"model.name={name}",
        f"padding.max_length={length}",
    ]
    for strategy in STRATEGIES:  # scored here, since a whole run would write a gigabyte of checkpoints each time
        with prepare(*settings, *strategy, "trainer.max_epochs=0") as prepared, torch.no_grad():
            job = Job(prepared, Ranks())
            batches = [batch.tensors() for batch in prepared.test.batches()]
            parts = [job.task.score(job.model.eval()(batch), batch) for batch in batches]
        assert sum(each.counts.sum() for each in parts) == count
        assert sum(each.losses.sum() for each in parts) / count == pytest.approx(total / count, abs=1e-4)


@pytest.mark.slow
def test_packing_real_text_wastes_little(real_data):
    assert inspect(*real_mixture(real_data), "padding=packed", "tokenizer=word")["padding/share"] < 0.03


def test_a_killed_run_on_a_mixture_resumes_to_the_undisturbed_one(mixture, tmp_path):
    settings = [
        *mixture,
        *SMALL,
        "padding=packed",
        "padding.batch_size=8",
        "trainer.max_epochs=3",
        "data.epoch_rows=100",
    ]
    settings += ["checkpoint.every_n_steps=2", "refresh.batch_transforms=[own_batch_code.send_signal]"]
    undisturbed = train(tmp_path / "undisturbed", *settings)
    killed = forked(*settings, f"hydra.run.dir={tmp_path / 'killed'}", env={"STOP_AT": f"{int(signal.SIGKILL)} 1 6"})
    assert killed.code == -signal.SIGKILL, killed.err
    assert "Resuming at epoch 1." in succeed("resume", tmp_path / "killed").err
    resumed = type(undisturbed)(tmp_path / "killed")
    assert repeatable(resumed.results()) == repeatable(undisturbed.results())
    assert repeatable(resumed.metrics()) == repeatable(undisturbed.metrics())


def test_labelled_tables_mix_and_predict(reviews, tmp_path):
    other = tmp_path / "other.jsonl"
    other.write_text(
        "\n".join(json.dumps({"body": f"{row['review']} again", "y": row["mood"]}) for row in read_csv(reviews))
    )
    sources = f"data.sources={{a:{{path:'{reviews}',text:review,target:mood,weight:3}},"
    sources += f"b:{{path:'{other}',text:body,target:y}}}}"
    results = train(tmp_path / "run", "data=mix", sources, *SMALL, "trainer.max_epochs=1").results()
    assert results["source/a/share"] == pytest.approx(0.75, abs=0.01)
    assert {"test/auc", "test/auc/a", "test/auc/b"} <= results.keys()
    assert len(succeed("predict", tmp_path / "run", reviews).out.splitlines()) == 121
