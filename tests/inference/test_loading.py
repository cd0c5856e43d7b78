"""What loading a saved model imports, reads and lets its config call."""

import json
import os
import subprocess
import sys

import pytest
from support import TESTS, TINY, read_csv, succeed, table, train

from runner.config.trust import is_built_in
from runner.data import padding
from runner.runs import folder as run_folder
from runner.tasks.kinds import KINDS


@pytest.fixture(scope="module")
def trained(reviews, tmp_path_factory):
    return train(tmp_path_factory.mktemp("trained") / "run", *table(reviews), *TINY, "trainer.max_steps=1")


def test_a_saved_model_is_used_without_lightning(trained, reviews, tmp_path):
    script = f"""
import sys, runner
from runner.__main__ import main
folder, file = {str(trained.path)!r}, {str(reviews)!r}
assert set(runner.load(folder).predict(["good"])[0]) == {{"happy", "sad"}}
assert main(["predict", folder, "--out", {str(tmp_path / "out.csv")!r}]) == main(["evaluate", folder, file]) == 0
assert "torch" in sys.modules and not [name for name in sys.modules if "lightning" in name.partition(".")[0]]
"""
    env = os.environ | {"PYTHONPATH": str(TESTS.parent)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_predict_reads_the_saved_config_once(trained, reviews, tmp_path, monkeypatch):
    read, check = [], run_folder.refuse_alias_nest
    monkeypatch.setattr(run_folder, "refuse_alias_nest", lambda text, path: (read.append(path), check(text, path)))
    (tmp_path / "out.csv").write_text("an earlier output, which is checked against the files of the data")
    succeed("predict", trained.path, reviews, "--out", tmp_path / "out.csv")
    assert read == [trained.model_dir / "config.yaml"]


def test_a_task_without_a_target_is_evaluated_as_its_run_tested_it(reviews, tmp_path):
    overrides = [*table(reviews, "null"), "data.task=own_vectors.Sketch", *TINY, "trainer.max_steps=2"]
    run = train(tmp_path / "run", *overrides)
    tested = {row["id"] for row in read_csv(run.predictions_file)}
    texts = [json.dumps({"review": row["review"]}) for row in read_csv(reviews) if row["id"] in tested]
    (tmp_path / "texts.jsonl").write_text("\n".join(texts))
    found = json.loads(succeed("evaluate", run.path, tmp_path / "texts.jsonl", "--trust-code", "--json").out)
    expected = {key: run.results()[key] for key in ("data/test_rows", "test/loss", "test/distance")}
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_new_built_in_class_is_trusted_with_no_entry_in_a_list(monkeypatch):
    assert all(is_built_in(kind.task, "task") for kind in KINDS.values())
    for module, trusted in (("runner.data.padding", True), ("strangers", False)):
        monkeypatch.setattr(padding, "New", type("New", (padding.Longest,), {"__module__": module}), raising=False)
        assert is_built_in("runner.data.padding.New", "padding") is trusted


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("runner.data.padding.Longest", "tokenizer"),  # ours, but for another place
        ("runner.data.cache.Cache", "data"),
        ("runner.tasks.base.Task", "task"),
        ("runner.data.source.Source", "data"),
        ("runner.runs.atomic.write_text", "task"),
        ("runner.runs.atomic.write_text", "sample"),
        ("runner.models.options.needs_of", "model"),
        ("runner.runs.atomic.Path", "data"),  # a library's class, by way of our module
        ("runner.runs.atomic.os.getcwd", "padding"),
        ("runner.no_such_module.Task", "task"),
        ("runner.__main__.main", "task"),
        (None, "tokenizer"),
    ],
)
def test_nothing_else_is_trusted(name, place):
    assert not is_built_in(name, place)


def test_checking_a_name_does_not_import_a_users_module(tmp_path, monkeypatch):
    (tmp_path / "runner_extras.py").write_text("from runner import Task\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert not is_built_in("runner_extras.Task", "task") and "runner_extras" not in sys.modules
