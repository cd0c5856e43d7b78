import pickle
import random
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal

import pytest
import yaml
from support import TESTS, TINY, inspect, refuse, succeed, table, train

from runner.config.arguments import convert
from runner.config.compose import compose
from runner.config.experiment import build_experiment
from runner.config.loader import Loader
from runner.config.overrides import parse, quote_overrides
from runner.errors import Count, Share, UsageError

OPTIONS = [f"{group}={option}" for group, options in Loader().options().items() for option in options]


def config(*overrides):
    return yaml.safe_load(succeed("--cfg", *overrides).out)


@pytest.mark.parametrize("option", OPTIONS)
def test_every_shipped_option_builds(option):
    needs = {
        "model=pretrained": ["model.name=some/model"],
        "tokenizer=pretrained": ["tokenizer.name=some/model"],
        "data=mix": ["data.sources.a.path=a.csv"],
    }
    composed = compose([*["experiment=padding_study"] * option.startswith("arm="), option, *needs.get(option, [])])
    build_experiment(composed.config, composed.given)
    group, name = option.split("=")
    assert group == "search" or composed.config["choice"][group] == name  # a search is no part of its trials


@pytest.mark.parametrize(
    ("typo", "offer"),
    [
        ("paddding=fixed", "'padding'"),
        ("padding=bucketd", "'bucketed'"),
        ("padding.max_lenght=5", "'padding.max_length'"),
        ("+padding.max_lenght=5", "'padding.max_length'"),
        ("padding.side=lft", "'left'"),
        ("padding.eval.sied=left", "'padding.eval.side'"),
        ("++model.hiden=5", "'model.hidden'"),
        ("trainer.max_epoch=5", "'trainer.max_epochs'"),
        ("optim.lr=fast", "a number"),
        ("model.dropout=1.5", "from 0 to"),
        ("sede=1", "'seed'"),
        ("data.task=binery", "'binary'"),
        ("data.text=reveiw", "'review'"),
        ("data.path=/nowhere/reviews.csv", "/nowhere/reviews.csv"),
        ("trainer.limit_val_batches=2", "data.limit"),
        ("samples.count=3", "only language models"),
        ("seed=1,2", "Add -m"),
        ("--multirn", "'--multirun'"),
    ],
)
def test_a_mistake_gets_the_nearest_name_and_leaves_no_folder(reviews, tmp_path, typo, offer):
    message = refuse(*table(reviews), typo, f"hydra.run.dir={tmp_path / 'run'}")
    assert offer in message and len(message.splitlines()) <= 3
    assert not (tmp_path / "run").exists()


def test_a_typo_is_found_before_anything_slow_is_imported(reviews, tmp_path):
    script = f"""
import sys
from pathlib import Path
from typing import Annotated, Literal
from runner.__main__ import main
codes = [main([*{table(reviews)}, typo]) for typo in ("padding=fixd", "trainer.devics=2", "data.text=reveiw")]
print(codes, {{"torch", "pytorch_lightning", "datasets", "wandb", "transformers"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=TESTS.parent, text=True) == "[2, 2, 2] set()\n"


def test_help_lists_commands_groups_and_options():
    text = succeed("--help").out
    assert all(word in text for word in ("inspect", "resume", "predict", "compare", "bucketed", "padding_study"))


def test_data_brings_its_own_options_and_the_command_line_wins():
    assert {"tokenizer": "smiles", "model": "lstm", "refresh": "augment"}.items() <= config("data=smiles")[
        "choice"
    ].items()
    for overrides in (["data=smiles", "model=gru", "model.hidden=7"], ["model.hidden=7", "model=gru", "data=smiles"]):
        assert {"cell": "gru", "hidden": 7}.items() <= config(*overrides)["model"].items()


def test_another_target_drops_the_options_other_keys():
    assert compose(["data=smiles", "model._target_=mine.Net", "model.width=3"]).config["model"] == {
        "_target_": "mine.Net",
        "width": 3,
    }


def test_a_pretrained_model_picks_its_tokenizer_and_refuses_another():
    assert config("model=pretrained", "model.name=a/b")["tokenizer"]["name"] == "a/b"
    assert "needs tokenizer=pretrained" in refuse("--cfg", "model=pretrained", "tokenizer=word")


def test_a_users_conf_adds_options_and_replaces_ours(reviews, tmp_path, monkeypatch):
    (tmp_path / "conf" / "padding").mkdir(parents=True)
    (tmp_path / "conf" / "__init__.py").touch()
    (tmp_path / "conf/padding/mine.yaml").write_text("defaults: [fixed, _self_]\nmax_length: 9\n")
    (tmp_path / "conf/padding/longest.yaml").write_text("_target_: runner.data.padding.Longest\nbatch_size: 3\n")
    monkeypatch.chdir(tmp_path)
    assert (
        train(tmp_path / "run", *table(reviews), *TINY, "padding=mine", "trainer.max_epochs=0").config()["padding"][
            "max_length"
        ]
        == 9
    )
    assert inspect(*table(reviews), "padding=longest")["epoch/steps"] == 32


def test_a_group_of_ones_own_can_be_picked_with_or_without_an_experiment_that_lists_it(tmp_path, monkeypatch):
    files = {"size/big": "seed: 7", "size/small": "seed: 3", "experiment/sized": "defaults: [{/size: small}]"}
    for name, text in files.items():
        (tmp_path / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "conf" / f"{name}.yaml").write_text(f"# @package _global_\n{text}")
    monkeypatch.chdir(tmp_path)
    picks = [["size=big"], ["experiment=sized"], ["experiment=sized", "size=big"]]
    assert [compose(each).config["seed"] for each in picks] == [7, 3, 7]


def test_word_vectors_may_be_behind_a_url_that_holds_no_key():
    def vectors(url):
        return compose(quote_overrides(["model=gru", f"model.vectors={url}"], sweep=False)).config["model"]["vectors"]

    assert vectors("http://127.0.0.1:9/glove.zip") == "http://127.0.0.1:9/glove.zip"
    with pytest.raises(UsageError, match="model.vectors holds a login or a key"):
        vectors("http://127.0.0.1:9/glove.zip?token=abc")


def test_any_path_reaches_the_config_as_typed():
    rng = random.Random(0)
    for _ in range(400):
        path = "/" + "".join(rng.choices("ab1 =é語()[]{}~,:'\"\\*?#%&;!@+-_./", k=rng.randint(1, 12)))
        for key in ("data.path", "hydra.run.dir"):
            assert parse(quote_overrides([f"{key}={path}"], sweep=False)[0]).value() == path


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("Price (€)", "Price (€)"),
        ("a=b", "a=b"),
        ("user's review", "user's review"),
        ("[Titre é,Price (€),2]", ["Titre é", "Price (€)", 2]),
        ("'a,b'", "a,b"),
        ("3", 3),
    ],
)
def test_column_names_are_quoted_for_the_user(typed, value):
    assert config(f"data.text={typed}")["data"]["text"] == value


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("logger=null", "Pick one of: csv, none"),
        ("~refresh", "cannot be null or removed"),
        ("lr=0.1", "'optim.lr'"),
        ("epochs=1", "'trainer.max_epochs'"),
        ("--seed 3", "seed=N"),
        ("padding=fixed padding.buckets=8", "padding=bucketed"),
        ("optim.arguments.lr=0.5", "Set optim.lr"),
        ("experiment.lr=3", "experiment="),
        ("hydra.job.chdir=true", "cannot apply"),
        ("refresh.stages=3", "a list"),
        ("refresh=augment refresh.workers=0 refresh.every_n_epochs=2 data.epoch_rows=9", "each epoch has other rows"),
        ("monitor.metric=test/auc", "test score"),
    ],
)
def test_a_setting_that_would_do_nothing_or_harm_is_refused(reviews, tmp_path, settings, message):
    assert message in refuse(*table(reviews), "logger=none", *settings.split(), f"hydra.run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_settings_for_text_are_refused_without_text_and_a_mistyped_suggestion_too(reviews, tmp_path, monkeypatch):
    settings = ["inspect", "data=table", f"data.path={reviews}", "data.numeric=price", "data.target=mood"]
    assert "has no text" in refuse(*settings, "model.hidden=3")
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    (tmp_path / "conf" / "experiment" / "mine.yaml").write_text("# @package _global_\ndata: {suggested: {droput: 0}}")
    monkeypatch.chdir(tmp_path)
    assert "Did you mean 'dropout'" in refuse(*settings, "experiment=mine")


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (float, 1, 1.0),
        (Count | Share | None, 1, 1),
        (Count | Share | None, 1.0, 1.0),
        (list[float] | None, [1, 2.5], [1.0, 2.5]),
        (Literal["auto", 32], 32, 32),
        (tuple[int, int], [3, 5], [3, 5]),
        (Path | None, "a/b", "a/b"),
        (Annotated[int, ["a note"]], 2, 2),
    ],
)
def test_a_value_of_the_right_type_or_of_one_that_yaml_lacks_passes(hint, value, expected):
    assert repr(convert(value, hint, "a.b")) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (int, True, "a.b=True: expected a whole number."),
        (int, 2.0, "a.b=2.0: expected a whole number."),
        (float, True, "a.b=True: expected a number."),
        (float, "1", "a.b=1: expected a number."),
        (float, float("nan"), "a.b=nan: expected a number."),
        (Share, float("nan"), "a.b=nan: expected a number from 0 to 1."),
        (bool, 1, "a.b=1: expected true or false."),
        (str, 1, "a.b=1: expected a text."),
        (Count, None, "a.b needs a value: a whole number of 1 or more."),
        (dict[str, Count], {"c": 0}, "a.b.c=0: expected a whole number of 1 or more."),
        (
            list[Literal["train", "val"]],
            ["val", "trian"],
            "a.b=['val', 'trian']: expected a list. Did you mean 'train'?",
        ),
    ],
)
def test_no_value_is_coerced_into_another(hint, value, message):
    with pytest.raises(UsageError) as refusal:
        convert(value, hint, "a.b")
    assert str(refusal.value) == message


def test_a_composed_config_cannot_be_changed_also_after_it_went_to_another_process():
    composed = compose([])
    for config in (composed.config, pickle.loads(pickle.dumps(composed)).config):
        with pytest.raises(TypeError, match="cannot be changed"):
            config["trainer"]["devices"] = 2
    assert composed.with_settings("trainer", {"devices": 2}).config["trainer"]["devices"] == 2
    assert composed.config["trainer"]["devices"] == 1
