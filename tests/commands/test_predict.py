import csv
import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from safetensors.torch import load_file
from support import TINY, hub_model, launch, read_csv, refuse, succeed, table, train

import runner
from runner.config.compose import compose
from runner.config.loader import Loader
from runner.config.trust import refuse_foreign_code

COLUMNS = ["data.text=[review,title]", "data.categorical=shop", "data.numeric=weight"]


@pytest.fixture(scope="module")
def moved(reviews, tmp_path_factory):
    """A run's model/ and its test predictions, with the run, its data and its cache gone."""
    home = tmp_path_factory.mktemp("moved")
    data = shutil.copy(reviews, home / "data.csv")
    folder = train(home / "run", *table(data), *TINY, *COLUMNS, "trainer.max_epochs=2", f"cache_dir={home / 'cache'}")
    predictions = read_csv(folder.predictions_file)
    shutil.move(folder.model_dir, home / "elsewhere")
    shutil.rmtree(folder.path), shutil.rmtree(home / "cache"), data.unlink()
    return home / "elsewhere", predictions


def predict(*arguments):
    return list(csv.DictReader(io.StringIO(succeed("predict", *arguments).out)))


def assert_same(predicted, expected):
    by_id = {row["id"]: row for row in predicted}
    for row in expected:
        for label in row.keys() - {"id"}:
            assert float(by_id[row["id"]][label]) == pytest.approx(float(row[label]), abs=1e-5)


def test_a_moved_model_gives_the_runs_predictions_in_the_files_order(moved, reviews):
    predicted = predict(moved[0], reviews)
    assert [row["id"] for row in predicted] == [row["id"] for row in read_csv(reviews)]
    assert_same(predicted, moved[1])


def test_python_gives_what_the_command_gives(moved, reviews):
    rows = [row | {"weight": float(row["weight"]) if row["weight"] else None} for row in read_csv(reviews)]
    answers = runner.load(moved[0]).predict(rows)
    assert_same([{"id": row["id"], **each} for row, each in zip(rows, answers, strict=True)], moved[1])
    with pytest.raises(runner.UsageError, match="Give a dict"):
        runner.load(moved[0]).predict(["one text"])


def test_new_rows_need_no_target_and_may_be_empty_unseen_or_named_otherwise(moved, tmp_path):
    rows = [
        {"id": "=1+1", "body": "good zzz", "title": "", "shop": "unseen", "weight": 1e9},
        {"id": "007", "body": None, "title": None, "shop": None, "weight": None},
    ]
    (path := tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "data.text" in refuse("predict", moved[0], path)
    predicted = predict(moved[0], path, "data.text=[body,title]")
    assert [row["id"] for row in predicted] == ["'=1+1", "007"]
    assert all(float(row["happy"]) + float(row["sad"]) == pytest.approx(1) for row in predicted)


def test_a_failed_prediction_leaves_an_earlier_output_whole(moved, tmp_path):
    (out := tmp_path / "out.csv").write_text("earlier")
    (path := tmp_path / "new.csv").write_text("review,title,shop,weight\ngood,,a,1\nbad,,b,heavy\n")
    assert "line 3" in refuse("predict", moved[0], path, "--out", out)
    assert out.read_text() == "earlier"
    assert "language model" in refuse("predict", moved[0], "--samples", "2")


@pytest.mark.parametrize(
    ("section", "change"),
    [
        ("model", {"_target_": "marker.Net"}),
        ("tokenizer", {"_target_": "marker.Net"}),
        ("padding", {"eval": {"_target_": "marker.Net"}}),
        ("data", {"task": "marker.Net"}),
        ("model", {"_target_": "runner.runs.atomic.write_text"}),
    ],
)
def test_someone_elses_model_imports_no_code_of_its_own(moved, reviews, tmp_path, monkeypatch, section, change):
    (tmp_path / "marker.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    folder = shutil.copytree(moved[0], tmp_path / "model")
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config[section] |= change
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert "--trust-code" in refuse("predict", folder, reviews)
    assert not (tmp_path / "imported").exists()


def test_a_model_holds_no_pickle_and_one_with_a_file_missing_is_refused(moved, reviews, tmp_path):
    files = [each.relative_to(moved[0]) for each in moved[0].rglob("*") if each.is_file()]
    assert {each.suffix for each in files} == {".json", ".yaml", ".safetensors", ".npy"}
    assert all(np.load(moved[0] / each, allow_pickle=False).size for each in files if each.suffix == ".npy")
    for number, file in enumerate(files):
        folder = shutil.copytree(moved[0], tmp_path / str(number))
        (folder / file).write_bytes((folder / file).read_bytes()[:10])
        assert str(folder) in refuse("predict", folder, reviews)
        (folder / file).unlink()
        assert str(folder) in refuse("predict", folder, reviews)


@pytest.mark.slow
def test_a_pretrained_encoder_fine_tunes_and_a_new_process_repeats_its_predictions(real_data, tmp_path):
    data = real_data / "toxic" / "train.csv"
    settings = ["data=toxic", f"data.path={data}", "data.limit=80", "padding.max_length=24", "padding.batch_size=16"]
    encoder = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    model = ["model=pretrained", f"model.name={encoder}"]
    folder = train(tmp_path / "run", *settings, *model, "padding.side=left", "trainer.max_epochs=2", *TINY[2:])
    name = "encoder.layer.0.output.dense.weight"
    (tuned,) = [each for key, each in load_file(folder.model_dir / "model.safetensors").items() if key.endswith(name)]
    original = load_file(f"{encoder}/model.safetensors")[name]
    assert 0 < (tuned - original).norm() < 0.2 * original.norm()
    expected = read_csv(folder.predictions_file)
    with open(tmp_path / "new.csv", "w", newline="", encoding="utf-8") as file:
        ids = {row["id"] for row in expected}
        rows = [[row["id"], row["comment_text"]] for row in read_csv(data) if row["id"] in ids]
        csv.writer(file).writerows([["id", "comment_text"], *rows, ["other", "a batch mate"]])
    outcome = launch("predict", folder.path, tmp_path / "new.csv", env={"HF_HUB_OFFLINE": "1"})
    assert outcome.code == 0, outcome.err
    assert_same(list(csv.DictReader(io.StringIO(outcome.out))), expected)
    saved = folder.model_dir / "pretrained" / "config.json"
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"attn_implementation": "eager"}))
    assert "can be code from the hub" in refuse("predict", folder.path, tmp_path / "new.csv")


def test_a_dataframe_has_the_categories_of_its_file(tmp_path):
    rows = {"flag": [n % 2 == 0 for n in range(40)], "size": [None, 1, 2, 2] * 10, "y": ["a", "b"] * 20, "n": range(40)}
    pd.DataFrame(rows).to_csv(path := tmp_path / "frame.csv", index=False)
    columns = ["data.categorical=[flag,size]", "data.numeric=n", "data.target=y"]
    folder = train(tmp_path / "run", "data=table", f"data.path={path}", *columns, *TINY[2:], "trainer.max_steps=2")
    answers = runner.load(folder.path).predict(pd.read_csv(path))
    assert_same([{"id": str(n), **each} for n, each in enumerate(answers)], predict(folder.path, path))
    path.write_text(path.read_text().replace("True", "yes"))
    assert "A 'flag' that training hardly saw: 20 of 40 rows" in succeed("predict", folder.path, path).err
    assert "has changed" in refuse("predict", folder.path)
    assert "split_seed" in refuse("predict", folder.path, "data.split_seed=1")
    for inputs in ([], [tmp_path / "*.csv"]):
        assert "overwrite" in refuse("predict", folder.path, *inputs, "--out", path)


def test_a_saved_config_cannot_call_our_other_functions(moved, tmp_path):
    folder, kept = shutil.copytree(moved[0], tmp_path / "model"), tmp_path / "kept.txt"
    kept.write_text("mine")
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["data"] = {"_target_": "runner.data.rows.samples.write_molecules", "folder": str(kept)}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert "--trust-code" in refuse("predict", folder) and kept.read_text() == "mine"


def test_every_shipped_option_loads_without_trust():
    for group in ("data", "tokenizer", "padding", "model"):
        for option in Loader().options()[group]:
            refuse_foreign_code(compose([f"{group}={option}"]).config, (group,))
    with pytest.raises(runner.UsageError, match="trust"):
        refuse_foreign_code(compose(["data.sample=os.system"]).config, ("data",))
