"""The headline data set: Kaggle's layout, and the order in which its origin is settled."""

import csv
import hashlib
import json
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sklearn.metrics import roc_auc_score
from support import TINY, inspect, launch, prepare, read_csv, refuse, succeed, train

from runner.data.rows.samples import write_comments
from runner.runs.folder import RunFolder

LABELS = ["toxic", "severe_toxic", "obscene", "threat", "insult", "identity_hate"]


@pytest.fixture(scope="module")
def kaggle(tmp_path_factory):
    """60 training rows, and 12 test rows of which every third is not scored."""
    folder = tmp_path_factory.mktemp("data") / "toxic"
    folder.mkdir()
    files = {
        "train": [
            ["id", "comment_text", *LABELS],
            *([f"{n}e3", f"word{n % 7} row {n}", *[n % 2] * 6] for n in range(60)),
        ],
        "test": [["id", "comment_text"], *([f"00{n}", f"heldout heldout {n}"] for n in range(12))],
        "test_labels": [["id", *LABELS], *([f"00{n}", *[n % 3 - 1] * 6] for n in reversed(range(12)))],
        "sample_submission": [["id", *LABELS]],
    }
    for name, rows in files.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    return folder


@pytest.fixture
def hub(kaggle):
    """A stand-in for the hub on loopback. `mode` is serve, refuse or break."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            is_file = "/resolve/" in self.path
            name = self.path.rpartition("/")[2]
            body = (kaggle / name).read_bytes() if is_file else json.dumps({"id": "a/b", "sha": "0" * 40}).encode()
            broken = server.mode == "break" and is_file
            self.send_response(401 if server.mode == "refuse" else 400 if broken else 200)
            tag = f'"{hashlib.sha1(body).hexdigest()}"'
            for key, value in {"Content-Length": len(body), "ETag": tag, "X-Repo-Commit": "0" * 40}.items():
                self.send_header(key, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_kaggles_folder_and_its_zip_of_zips_are_the_same_data(kaggle, tmp_path):
    with zipfile.ZipFile(tmp_path / "jigsaw.zip", "w") as outer:
        for file in kaggle.iterdir():
            with zipfile.ZipFile(tmp_path / "inner", "w") as inner:
                inner.write(file, file.name)
            outer.write(tmp_path / "inner", f"{file.name}.zip")
    plain, zipped = (inspect("data=toxic", f"data.path={each}") for each in (kaggle, tmp_path / "jigsaw.zip"))
    assert plain == zipped and plain["labels"] == LABELS
    assert [plain[f"data/{split}_rows"] for split in ("train", "val", "test", "dropped")] == [54, 6, 8, 4]


def test_the_vocabulary_knows_training_rows_only(kaggle):
    with prepare("data=toxic", f"data.path={kaggle}", "tokenizer=word", "tokenizer.min_count=1") as prepared:
        trained_on = {word for text in prepared.corpus.train["comment_text"].to_pylist() for word in text.split()}
        assert set(prepared.encoding.tokenizer.words()[4:]) == trained_on and "heldout" not in trained_on


def test_predict_writes_a_submission_with_the_unscored_rows_too(kaggle, tmp_path):
    folder = train(tmp_path / "run", "data=toxic", f"data.path={kaggle}", *TINY, "trainer.max_epochs=1")
    succeed("predict", folder.path, "--out", tmp_path / "submission.csv")
    rows = read_csv(tmp_path / "submission.csv")
    assert list(rows[0]) == ["id", *LABELS] and [row["id"] for row in rows] == [f"00{n}" for n in range(12)]
    assert [row["id"] for row in read_csv(folder.predictions_file)] == [f"00{n}" for n in range(12) if n % 3]


def test_runner_data_comes_before_the_hub_and_a_wrong_path_never_falls_back(kaggle, monkeypatch):
    monkeypatch.setenv("RUNNER_DATA", str(kaggle.parent))
    assert inspect("data=toxic")["data/origin"] == "path"
    assert "missing" in refuse("inspect", "data=toxic", f"data.path={kaggle / 'missing'}")


@pytest.mark.slow
def test_the_hub_then_the_sample_and_a_broken_download_is_an_error(kaggle, hub, tmp_path):
    def ask(mode, *overrides):
        hub.mode = mode
        address = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path / mode)}
        return launch("inspect", "--json", "data=toxic", *overrides, env={**address, "HF_HUB_OFFLINE": "0"})

    served = ask("serve")
    assert served.code == 0, served.err
    served = json.loads(served.out)
    assert (served["data/origin"], served["data/digest"]) == ("hub", inspect(f"data.path={kaggle}")["data/digest"])
    assert json.loads(ask("refuse", "data.limit=300").out)["data/origin"] == "sample"
    assert ask("refuse", "data.fallback=error").code == 2
    broken = ask("break")
    assert broken.code == 1 and "broke off" in broken.err


@pytest.mark.slow
def test_with_no_data_and_no_network_the_run_is_on_the_sample_and_says_so(tmp_path):
    small = ["model.hidden=16", "model.embedding=32", "trainer.max_epochs=2", "padding.max_length=100"]
    outcome = launch("data=toxic", "padding=bucketed", *small, f"hydra.run.dir={tmp_path}", env={"HF_HUB_OFFLINE": "1"})
    assert outcome.code == 0, outcome.err
    assert "synthetic sample" in outcome.err and "synthetic sample" in outcome.out and "data.path" in outcome.out
    assert "wandb sync" in outcome.err
    results = RunFolder(tmp_path).results()
    assert results["data/origin"] == "sample" and "synthetic" in results["name"] and results["test/auc"] > 0.7


def test_the_sample_is_the_same_every_time(tmp_path):
    write_comments(tmp_path)
    first = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    write_comments(tmp_path)
    assert first and {file.name: file.read_bytes() for file in tmp_path.iterdir()} == first


@pytest.mark.slow
def test_scikit_learn_gets_the_same_auc_on_real_comments(real_data, tmp_path):
    folder = train(tmp_path, f"data.path={real_data / 'toxic'}", *TINY, "data.limit=1500", "trainer.max_epochs=1")
    truth = {row["id"]: row for row in read_csv(real_data / "toxic" / "test_labels.csv")}
    rows = read_csv(folder.predictions_file)
    theirs = roc_auc_score(
        [[int(truth[row["id"]][label]) for label in LABELS] for row in rows],
        [[float(row[label]) for label in LABELS] for row in rows],
    )
    assert folder.results()["test/auc"] == pytest.approx(theirs, abs=1e-6)


def test_inspect_shows_lengths_strategies_labels_unknown_tokens_and_a_batch(kaggle):
    text = succeed("inspect", f"data.path={kaggle}").out.lower()
    assert all(word in text for word in ("length", "fixed", "bucketed", "identity_hate", "unknown", "batch", "word"))
