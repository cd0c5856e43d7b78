"""`evaluate`, the forms and means of `predict`, and fitted thresholds and temperatures."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from scipy import optimize, special
from sklearn import metrics
from speech_support import audio, write_clips, write_table
from support import TESTS, TINY, read_csv, refuse, succeed, table, train, write_reviews
from tagging_support import sentences, write_conll

import runner
from runner.tasks.classification.calibration import best_threshold

QUICK = [*TINY, "trainer.max_epochs=1"]


def write(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def evaluate(*arguments):
    return json.loads(succeed("evaluate", *arguments, "--json").out)


def predict(*arguments):
    return list(csv.DictReader(io.StringIO(succeed("predict", *arguments).out)))


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def of_the_test(results):
    return {key: value for key, value in results.items() if key.startswith(("test/", "signature/", "data/test_rows"))}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("evaluate")
    (home / "data").mkdir()
    for seed, (split, count) in enumerate({"train": 120, "val": 60, "test": 40}.items()):
        rows = read_csv(write_reviews(home / "data" / f"{split}.csv", count, seed))
        for number, row in enumerate(rows):
            row["noisy"] = {"happy": "sad", "sad": "happy"}[row["mood"]] if number % 5 == 0 else row["mood"]
            row["topics"] = "|".join([row["mood"], *(["rare"] if split == "train" and number % 3 else [])])
            row["soft"], row["gaps"] = round(number % 7 / 6, 2), "" if number % 4 == 0 else row["long"]
            row["shop"] = "?" if number == 3 else row["shop"]
            row["words"], row["tags"] = f"w{number % 8} w{number % 5} w{number}", "low high low"
        write(home / "data" / f"{split}.csv", rows)
        turns = [{"prompt": row["review"][:20], "completion": row["mood"]} for row in rows[:30]]
        (home / f"{split}.jsonl").write_text("\n".join(map(json.dumps, turns)))
        write_table(home / f"{split}.tsv", write_clips(home, 10, split, seed))
    write_conll(home / "train.conll", sentences()[:-20])
    write_conll(home / "test.conll", sentences()[-20:])
    return home


@pytest.fixture(scope="module")
def trained(home):
    """Train on the table's files once for each list of overrides."""
    runs = {}

    def trained(target, *more):
        if (target, more) not in runs:
            runs[target, more] = train(home / f"run{len(runs)}", *table(home / "data", target), *QUICK, *more)
        return runs[target, more]

    return trained


SHOPS = ("shop", "data.drop_labels=['?']")
LISTS = ("topics", "data.label_separator=pipe")
CALIBRATED = ("trainer.max_epochs=6", "optim.lr=0.03", "calibrate.temperature=true", "calibrate.thresholds=true")
TABLES = {
    "binary": ("noisy", *CALIBRATED),
    "soft": ("soft", "data.task=binary"),
    "multiclass": SHOPS,
    "flags": ("[liked,gaps]", *CALIBRATED),
    "lists": LISTS,
    "bf16": ("price", "data.target_scale=log", "data.numeric=[weight]", "trainer.precision=bf16-mixed"),
    "language_model": ("null", "data.task=language_model", "padding.max_length=8"),
    "own": ("tags", "data.text=words", "data.task=own_fields.Tagging", "tokenizer=word"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_tables_own_test_file_gives_the_runs_own_scores(home, trained, name):
    run = trained(*TABLES[name])
    found = evaluate(run.path, home / "data" / "test.csv", *["--trust-code"] * (name == "own"))
    assert of_the_test(found) == pytest.approx(of_the_test(run.results()))


@pytest.mark.parametrize("name", ["ctc", "tagging", "seq2seq", "chat", "text", "mix"])
def test_other_sources_give_the_runs_own_scores_too(home, tmp_path, name):
    rows, short = home / "data" / "train.csv", "generate.max_length=4"
    columns = ["data.text=title", "data.target=mood"]
    overrides, file = {
        "ctc": (audio(home / "train.tsv"), home / "test.tsv"),
        "tagging": (["data=tagging", f"data.path={home / 'train.conll'}"], home / "test.conll"),
        "seq2seq": (["data=seq2seq", f"data.path={rows}", *columns, short], rows.with_stem("test")),
        "chat": (["data=chat", f"data.path={home / 'train.jsonl'}", short], home / "test.jsonl"),
        "text": (["data=text", f"data.path={rows}", "data.text=review", "model=gru"], rows.with_stem("test")),
        "mix": (["data=mix", f"data.sources.a.path={rows}", *columns], rows.with_stem("test")),
    }[name]
    key = "data.sources.a.test_path" if name == "mix" else "data.test_path"
    run = train(tmp_path / "run", *overrides, f"{key}={file}", *QUICK)
    wanted = {key: value for key, value in of_the_test(run.results()).items() if not key.endswith("/a")}
    assert of_the_test(evaluate(run.model_dir, file)) == pytest.approx(wanted)


def test_a_model_of_format_1_is_scored_as_it_predicts(tmp_path):
    folders = [file.parent for file in sorted((TESTS / "format_1").rglob("encoding.json"))]
    tasks = {json.loads((f / "encoding.json").read_text())["task"]: f for f in folders if f.name == "model"}
    folder = tasks.get("binary") or tasks["multiclass"]
    model = runner.load(folder)
    columns = model.task.encoding.columns
    rows = [
        dict.fromkeys(columns.inputs, "1") | {columns.text[0]: text, columns.target[0]: model.labels[number % 2]}
        for number, text in enumerate(["good w1", "bad w2", "w3 bad", "good"])
    ]
    likelihoods = [answer[row[columns.target[0]]] for answer, row in zip(model.predict(rows), rows, strict=True)]
    found = evaluate(folder, write(tmp_path / "new.csv", rows))
    assert found["test/loss"] == pytest.approx(-np.log(likelihoods).mean(), rel=1e-4)


def test_a_new_file_may_have_other_names_and_one_class_but_no_new_label(home, trained, tmp_path):
    run, rows = trained(*SHOPS), [{"body": "good", "y": " a "}, {"body": "bad", "y": ""}, {"body": "w1", "y": "?"}]
    keys = ["data.text=body", "data.target=y"]
    found = evaluate(run.path, write(tmp_path / "new.csv", rows), *keys)
    assert found["data/test_rows"] == 1
    assert found["test/loss"] == pytest.approx(-np.log(runner.load(run.path).predict(["good"])[0]["a"]), rel=1e-5)
    file = write(tmp_path / "new.csv", [*rows, {"body": "x", "y": "z"}])
    message = refuse("evaluate", run.path, file, *keys)
    assert "line 5" in message and "'z'" in message and "data.labels" not in message
    assert evaluate(run.path, file, *keys, "data.drop_labels=[z]") == found
    assert "data.limit" in refuse("evaluate", run.path, file, "data.limit=1")
    assert "--device" in refuse("evaluate", run.path, file, *keys, "--device", "cuda:99")
    file = write(tmp_path / "new.csv", [{"review": "a", "topics": "sad"}, {"review": "b", "topics": "sad|new"}])
    assert "line 3" in refuse("evaluate", trained(*LISTS).path, file)
    assert of_the_test(evaluate(run.path, home / "data")) == pytest.approx(of_the_test(run.results()))


def test_the_temperature_and_the_threshold_are_the_best_on_the_validation_rows(home, trained):
    run = trained(*TABLES["binary"])
    results, val = run.results(), home / "data" / "val.csv"
    temperature, threshold = results["calibration/temperature"], results["calibration/threshold/sad"]
    truth, probabilities = [row["noisy"] == "sad" for row in read_csv(val)], column(predict(run.path, val), "sad")
    logits = special.logit(probabilities) * temperature
    assert metrics.log_loss(truth, special.expit(logits)) == pytest.approx(results["val/loss"], rel=1e-4)
    best = optimize.minimize(lambda scale: metrics.log_loss(truth, special.expit(logits * scale)), [1.0])
    assert temperature == pytest.approx(np.clip(1 / best.x[0], 0.05, 20), rel=1e-2) and abs(temperature - 1) > 0.02
    f1s = [metrics.f1_score(truth, probabilities >= cut) for cut in probabilities]
    assert metrics.f1_score(truth, probabilities > threshold) == pytest.approx(max(f1s))

    test = home / "data" / "test.csv"
    truth, saved = [row["noisy"] == "sad" for row in read_csv(test)], column(read_csv(run.predictions_file), "sad")
    assert results["test/loss"] == pytest.approx(metrics.log_loss(truth, saved), rel=1e-4)
    assert results["test/f1"] == pytest.approx(metrics.f1_score(truth, saved > threshold))
    assert column(predict(run.path, test), "sad") == pytest.approx(saved, abs=1e-5)
    labels = np.where(saved > threshold, "sad", "happy").tolist()
    assert [row["label"] for row in predict(run.path, test, "--labels")] == labels
    assert [row["label_1"] for row in predict(run.path, test, "--top-k", 1)] == labels
    assert runner.load(run.path).predict([row["review"] for row in read_csv(test)], labels=True) == labels


def test_each_label_gets_its_threshold_from_its_known_cells(home, trained):
    run, val = trained(*TABLES["flags"]), home / "data" / "val.csv"
    known = np.array([row["gaps"] != "" for row in read_csv(val)])
    truth = np.array([row["gaps"] == "1" for row in read_csv(val)])[known]
    probabilities = column(predict(run.path, val), "gaps")[known]
    ours = metrics.f1_score(truth, probabilities > run.results()["calibration/threshold/gaps"])
    assert ours == pytest.approx(max(metrics.f1_score(truth, probabilities >= cut) for cut in probabilities))


def test_a_threshold_never_parts_tied_rows():
    rng = np.random.default_rng(0)
    for _ in range(20):
        probabilities, truth = rng.integers(0, 6, 30) / 5, rng.random(30) < 0.3
        precision, recall, _ = metrics.precision_recall_curve(truth, probabilities)
        best = (2 * precision * recall / np.maximum(precision + recall, 1e-9)).max()
        assert metrics.f1_score(truth, probabilities > best_threshold(probabilities, truth)) == pytest.approx(best)


@pytest.mark.parametrize(
    "target, more", [("price", "calibrate.temperature=true"), ("stars", "calibrate.thresholds=true")]
)
def test_what_cannot_be_fitted_is_refused(home, tmp_path, target, more):
    message = refuse(*table(home / "data", target), *QUICK, more, f"hydra.run.dir={tmp_path / 'run'}")
    assert f"{more.partition('=')[0]} cannot apply" in message


def test_the_top_k_are_the_likeliest_in_order(home, trained):
    run, file = trained(*SHOPS), home / "data" / "test.csv"
    for row, top in zip(predict(run.path, file), predict(run.path, file, "--top-k", 2), strict=True):
        first, second, _ = sorted("abc", key=lambda label: -float(row[label]))
        assert list(top.values()) == [row["id"], first, row[first], second, row[second]]
    assert "from 1 to 3" in refuse("predict", run.path, file, "--top-k", 4)
    assert "--labels cannot apply" in refuse("predict", trained(*TABLES["bf16"]).path, file, "--labels")


def test_a_sample_submission_gives_the_columns_the_rows_and_the_form(trained, tmp_path):
    file = write(tmp_path / "new.csv", [{"Key": key, "review": f"good w{n}"} for n, key in enumerate(["-x", "y", "z"])])

    def filled(run, *more, **cells):
        sample = write(tmp_path / "sample.csv", [{"Key": key, **cells} for key in ("z", "-x")])
        rows = predict(run.path, file, "--submission", sample, *more)
        assert [row["Key"] for row in rows] == ["z", "-x"] and list(rows[0]) == ["Key", *cells]
        return list(rows[0].values())[1:]

    shops, mood = trained(*SHOPS), trained(*TABLES["binary"])
    plain = predict(shops.path, file)[2]
    order = sorted("abc", key=lambda label: -float(plain[label]))
    assert filled(shops, c=1, a=0, b=0) == [plain[label] for label in "cab"]
    assert filled(shops, shop="a") == order[:1]
    assert filled(shops, shop="a b") == [" ".join(order[:2])]
    label = predict(mood.path, file, "--labels")[2]["label"]
    assert filled(mood, y=0.5) == filled(mood, "--probabilities", y=0) == [predict(mood.path, file)[2]["sad"]]
    assert filled(mood, y="sad") == [label] and filled(mood, y=0) == [str(int(label == "sad"))]
    sample = write(tmp_path / "sample.csv", [{"Key": "y", "shop": "a"}, {"Key": "gone", "shop": "a"}])
    assert "line 3" in refuse("predict", shops.path, file, "--submission", sample, "--out", tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()
    assert "overwrite" in refuse("predict", shops.path, file, "--submission", sample, "--out", sample)


def test_several_runs_and_a_sweep_are_averaged_by_label(home, trained, tmp_path):
    file, sweep = home / "data" / "test.csv", tmp_path / "sweep"
    reordered = [*table(home / "data", "shop"), SHOPS[1], "data.labels=[c,a,b]", *QUICK]
    succeed("-m", *reordered, "seed=1,2", f"hydra.sweep.dir={sweep}")
    folders = [trained(*SHOPS).path, sweep / "0", shutil.copytree(sweep / "1" / "model", tmp_path / "moved")]
    alone, mean = [predict(folder, file) for folder in folders], predict(folders[0], sweep, file)
    assert mean == predict(*folders, file) and [row["id"] for row in mean] == [row["id"] for row in alone[0]]
    for label in "abc":
        assert column(mean, label) == pytest.approx(np.mean([column(rows, label) for rows in alone], axis=0))
    assert "cannot be averaged" in refuse("predict", folders[0], trained(*TABLES["binary"]).path, file)
    assert "'liked'" in refuse("predict", trained(*LISTS).path, trained(*TABLES["flags"]).path, file)


def test_rows_without_text_are_known_again_by_the_runs_id_column(reviews, tmp_path):
    data = ["data=table", f"data.path={reviews}", "data.categorical=shop", "data.target=mood", "data.id=review"]
    results = train(tmp_path / "run", *data, "logger=none", "trainer.max_epochs=1").results()
    scores = json.loads(succeed("evaluate", tmp_path / "run", reviews, "--json").out)
    assert "seen/loss" in scores and scores["data/test_rows"] <= results["data/val_rows"] + results["data/test_rows"]
