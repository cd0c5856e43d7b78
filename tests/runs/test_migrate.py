"""The one door for old runs: what keeps it the only one, and what keeps it complete."""

import ast
import json
import re
from pathlib import Path

import pytest
import yaml
from support import TESTS, succeed

import runner
from runner.analysis.settings import settings_of
from runner.config.compose import compose
from runner.runs import migrate
from runner.runs.folder import RunFolder, flatten

PACKAGE = Path(runner.__file__).parent
RELEASE_1 = json.loads(migrate.built_in_snapshot({}).read_text())["files"]
OPTIONS = [name.removesuffix(".yaml").replace("/", "=") for name in RELEASE_1 if re.match(r"(?!arm|clu)\w+/[^_]", name)]


def knows_a_format(source):
    """Give the lines that name a format number, or that take the number out of a stored file."""
    lines = [
        number
        for number, line in enumerate(source.splitlines(), 1)
        if re.search(r"(?<!SQLite )\b[Ff]ormat[ _]\d|\bFORMAT\b|FORMAT_\d|[Rr]elease \d|\bformat *(==|[<>]) *\d", line)
    ]
    for node in ast.walk(ast.parse(source if '"format"' in source else "")):
        is_get = isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ("get", "pop") and node.args
        keys = [node.slice] if isinstance(node, ast.Subscript) else node.args[:1] if is_get else []
        keys += node.keys if isinstance(node, ast.Dict) else []
        lines += [node.lineno for key in keys if isinstance(key, ast.Constant) and key.value == "format"]
    return lines


def test_no_other_file_knows_a_format_number():
    for telling in ('saved["format"] > 1', 'saved.get("format")', '{"format": 3}', "old = run.format == 1"):
        assert knows_a_format(telling)
    found = {
        str(file.relative_to(PACKAGE)): lines
        for file in PACKAGE.rglob("*.py")
        if (lines := knows_a_format(file.read_text(encoding="utf-8")))
    }
    assert list(found) == ["runs/migrate.py"], found


def began_in_release_1(folder, *overrides):
    """Compose a run as release 1's defaults give it."""
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text("choice: {}")
    return compose([*overrides, f"hydra.run.dir={folder}"]).config


@pytest.mark.parametrize("option", OPTIONS)
def test_an_old_run_gets_every_key_that_a_new_one_has(option, tmp_path):
    """A key that is missing here needs a line in migrate.py, or its Python default would decide for old runs."""
    old = began_in_release_1(tmp_path, option)
    picked = [f"{group}={name}" for group, name in old["choice"].items()]
    assert not flatten(compose(picked).config).keys() - flatten(old).keys()


@pytest.mark.parametrize("run", ["format_1/finished", "format_2/table/finished", "format_2/text/finished"])
def test_a_stored_config_is_migrated_once_and_for_all(run):
    config = RunFolder(TESTS / run).config()
    assert migrate.config(config) == config and "encoders" not in str(config)


@pytest.mark.parametrize("run", ["format_1/finished", "format_2/table/finished", "format_2/text/finished"])
def test_a_new_run_of_the_same_settings_is_the_same_variant(run, tmp_path):
    folder = RunFolder(TESTS / run)
    old = folder.config()
    (tmp_path / "config.yaml").write_text(folder.config_file.read_text())
    again = yaml.safe_load(succeed("--cfg", "job", "-cp", tmp_path, "-cn", "config").out)
    assert settings_of(again) == settings_of(old)


def test_a_users_own_file_may_name_a_class_where_it_used_to_be(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/tokenizer").mkdir(parents=True)
    (tmp_path / "conf/tokenizer/mine.yaml").write_text("_target_: runner.data.encoders.vocabulary.Words")
    assert compose(["tokenizer=mine"]).config["tokenizer"] == {
        "_target_": compose(["tokenizer=word"]).config["tokenizer"]["_target_"]
    }
