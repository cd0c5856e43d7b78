"""No command loses the user's work, and absurd settings are refused at once."""

import csv
import errno
import io
import json
import os
import re
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tracemalloc
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import pytest
from support import HELPERS, TESTS, TINY, read_csv, refuse, run, start, succeed, table, train, write_reviews

from runner.__main__ import main
from runner.data.streams import stream
from runner.errors import closest
from runner.runs.folder import RunFolder
from runner.tasks import predictor

QUICK = [*TINY, "trainer.max_epochs=1"]
WITH_CSV = [word.replace("logger=none", "logger=csv") for word in QUICK]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that was started from its parent folder with a relative path, under a umask that shares with the group."""
    home = tmp_path_factory.mktemp("safety")
    write_reviews(home / "reviews.csv")
    before = os.umask(0o007)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(home)
            return train(home / "run", *table("reviews.csv"), *WITH_CSV)
    finally:
        os.umask(before)


@pytest.fixture
def new_rows(tmp_path):
    (tmp_path / "new.csv").write_text("id,review\n-Xy3,good\n=1+1,bad\n-5,good\n\x1b[2Jx,bad\n")
    return tmp_path / "new.csv"


def test_every_file_of_a_run_follows_the_umask(trained):
    files = [file for file in trained.path.rglob("*") if file.is_file()]
    assert {file.name: stat.S_IMODE(file.stat().st_mode) for file in files} == {file.name: 0o660 for file in files}


def test_predict_counts_its_apostrophes_and_the_flag_it_offers_leaves_them_out(trained, new_rows):
    def ids(outcome):
        return [row["id"] for row in csv.DictReader(io.StringIO(outcome.out))]

    guarded = succeed("predict", trained.path, new_rows)
    assert ids(guarded)[:3] == ["'-Xy3", "'=1+1", "-5"] and "formulas: 2." in guarded.err and "--raw" in guarded.err
    raw = succeed("predict", trained.path, new_rows, "--raw")
    assert ids(raw) == ["-Xy3", "=1+1", "-5", "\x1b[2Jx"] and "apostrophe" not in raw.err


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_predict_sends_no_escape_sequence_to_a_terminal(trained, new_rows, flags):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    with redirect_stdout(Terminal()) as screen:
        assert main(["predict", str(trained.path), str(new_rows), *flags]) == 0
    assert "\x1b" not in screen.getvalue() and "\\x1b[2Jx" in screen.getvalue()


def test_out_replaces_no_data_and_no_file_of_a_run(trained, new_rows, tmp_path):
    (tmp_path / "link.csv").symlink_to(trained.predictions_file)
    data = trained.path.parent / "reviews.csv"
    tables = [data, trained.predictions_file, trained.path / "csv" / "metrics.csv", tmp_path / "link.csv"]
    cases = [(["predict", trained.path, new_rows], file) for file in [*tables, new_rows, trained.config_file]]
    cases += [(["compare", trained.path], file) for file in [*tables, trained.results_file]]
    cases += [(["compare", trained.path], trained.model_dir / "encoding.json")]
    for command, file in cases:
        before = file.read_bytes()
        assert "overwrite" in refuse(*command, "--out", file)
        assert file.read_bytes() == before
    for _ in range(2):
        succeed("predict", trained.path, new_rows, "--out", trained.path / "mine.csv")
    (trained.path / "mine.csv").unlink()


def test_a_submission_beside_the_splits_may_be_replaced(reviews, new_rows, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(reviews, tmp_path / "data" / "train.csv")
    folder = train(tmp_path / "run", *table(tmp_path / "data"), *QUICK)
    for _ in range(2):
        succeed("predict", folder.path, new_rows, "--out", tmp_path / "data" / "submission.csv")
    assert "overwrite" in refuse("predict", folder.path, new_rows, "--out", tmp_path / "data" / "train.csv")


@pytest.mark.slow
def test_the_memory_of_predict_does_not_grow_with_rows_times_classes(tmp_path, monkeypatch):
    (tmp_path / "wide.csv").write_text("review,mood\n" + "".join(f"w{n % 100} x{n},c{n % 100}\n" for n in range(1000)))
    folder = train(tmp_path / "run", *table(tmp_path / "wide.csv"), *QUICK, "padding.batch_size=500")
    monkeypatch.setattr(predictor, "_CELLS_AT_ONCE", 5000, raising=False)
    peaks = []
    for rows in (100, 1500):
        (tmp_path / "new.csv").write_text("review\n" + "w1 x2\n" * rows)
        tracemalloc.start()
        succeed("predict", folder.path, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(read_csv(tmp_path / "out.csv")) == 1500
    assert peaks[1] - peaks[0] < 1400 * 100 * 8  # holding them all would take five times this


@pytest.mark.parametrize("name", ["console.log", "conf_snapshot.json", "csv/metrics.csv", "results.json"])
def test_a_run_leaves_the_users_files_alone(reviews, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert name in refuse(*table(reviews), *WITH_CSV, f"hydra.run.dir={tmp_path}")
    assert (tmp_path / name).read_text() == "mine"


def chatter(signal_number=0):
    return f"refresh.batch_transforms=[{{_target_:own_mishaps.chatter,signal_number:{int(signal_number)}}}]"


def test_a_closed_pipe_costs_no_job_of_a_sweep(reviews, tmp_path):
    class ClosedPipe(io.StringIO):
        def write(self, text):
            if text.startswith("xxx") or self.tell():
                super().write("closed")
                raise BrokenPipeError(errno.EPIPE, "Broken pipe")
            return len(text)

    settings = ["-m", *table(reviews), *QUICK, chatter(), "seed=0,1", f"hydra.sweep.dir={tmp_path}"]
    with redirect_stdout(pipe := ClosedPipe()), redirect_stderr(pipe), suppress(OSError):
        main(settings)
    assert [RunFolder(tmp_path / job).results().get("status") for job in "01"] == ["finished"] * 2


@pytest.mark.slow
def test_a_closed_terminal_saves_and_stops_a_sweep(reviews, tmp_path):
    settings = [*table(reviews), *QUICK, "padding.batch_size=8", chatter(signal.SIGHUP), "seed=0,1"]
    with start(
        "-m", *settings, f"hydra.sweep.dir={tmp_path}", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ) as process:
        process.stdout.close()
        process.stderr.close()
        assert process.wait(timeout=240) == 128 + signal.SIGHUP
    job = RunFolder(tmp_path / "0")
    assert job.results()["status"] == "interrupted" and job.last_checkpoint.is_file()
    assert not (tmp_path / "1").exists()


def test_a_hangup_stays_ignored_under_nohup():
    code = "import signal\nfrom runner.training.process import *\n"
    code += "with StopRequest() as stop: signal.raise_signal(signal.SIGHUP)\nraise SystemExit(stop.number)"
    assert subprocess.run(["nohup", sys.executable, "-c", code], capture_output=True, cwd=TESTS.parent).returncode == 0


def test_a_job_that_failed_to_start_is_tried_again_on_data_named_from_here(reviews, tmp_path, monkeypatch):
    model = ["model._target_=own_mishaps.bag_once_there_is", f"model.file={tmp_path / 'there'}"]
    settings = [*table(reviews), *model, "logger=none", "trainer.max_epochs=1", r"name=\${seed}", "seed=0,1"]
    assert run("-m", *settings, f"hydra.sweep.dir={tmp_path / 'sweep'}").code == 1
    (tmp_path / "there").touch()
    shutil.copy(reviews, tmp_path / "moved.csv")
    monkeypatch.chdir(tmp_path)
    succeed("resume", "sweep", "data.path=moved.csv")
    config = RunFolder(tmp_path / "sweep" / "1").config()
    assert config["data"]["path"] == str(tmp_path / "moved.csv") and config["name"] == "${seed}"


@pytest.mark.parametrize(
    "name", ["0/results.json", "1/config.yaml", "1", "multirun.yaml", "conf_snapshot.json", "sweep.json"]
)
def test_a_sweep_leaves_the_users_files_alone(reviews, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    assert Path(name).name in refuse("-m", *table(reviews), *QUICK, "seed=0,1", f"hydra.sweep.dir={tmp_path}")
    assert {file: file.read_text() for file in tmp_path.rglob("*") if file.is_file()} == {
        tmp_path / name: '{"mine": 1}'
    }


def test_clearing_the_cache_removes_only_what_we_wrote(reviews, tmp_path):
    succeed("inspect", *table(reviews), f"cache_dir={tmp_path}")
    entry = next(tmp_path.glob("tokenizers/*/checksums.json")).parent
    names = ["tables/mine/checksums.json", "tables/mine/a.csv", "unpacked_clips/en/my_clip.wav", "hub/notes.json"]
    mine = {entry / "notes.txt", *(tmp_path / name for name in names)}
    for file in mine:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text('{"a.csv": "0"}')
    succeed("cache", "--clear", f"cache_dir={tmp_path}")
    assert {file for file in tmp_path.rglob("*") if file.is_file() and file.suffix != ".lock"} == mine


@pytest.mark.parametrize(
    ("typed", "known", "offered"),
    [
        ("trainer.strategy", ["trainer.max_time", "trainer.max_steps"], None),
        ("optim.momentum", ["optim.lr", "optim.warmup"], None),
        ("sentence", ["id", "sentiment_score", "text"], None),
        ("trainer.epochs", ["trainer.max_epochs", "trainer.devices"], "trainer.max_epochs"),
        ("val/acu", ["val/auc", "val/loss"], "val/auc"),
    ],
)
def test_only_a_near_name_is_offered(typed, known, offered):
    assert closest(typed, known) == offered


def test_a_resume_refuses_a_stream_edited_past_its_survey_and_takes_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "SURVEY_BYTES", 1)
    text = "".join(f"w{number % 50} line {number}\n" for number in range(30_000))
    (tmp_path / "corpus.txt").write_text(text)
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy" / "corpus.txt").write_text(text)
    settings = ["data=text", f"data.path={tmp_path / 'corpus.txt'}", "tokenizer=char", "model=gru", *QUICK]
    folder = train(tmp_path / "run", *settings, "data.epoch_rows=16", "data.eval_rows=4", "samples.count=0")
    succeed("resume", folder.path, f"data.path={tmp_path / 'copy' / 'corpus.txt'}")
    (tmp_path / "corpus.txt").write_text(text.replace("line 29999", "LINE 29999"))
    assert "The data has changed" in refuse("resume", folder.path, f"data.path={tmp_path / 'corpus.txt'}")


NEST = "a0: &a0 [x, x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
ABSURD = {
    "padding=fixed padding.max_length=1000000000": "limit of 1,000,000",
    "padding=fixed padding.max_length=999999": "limit is 30,000,000",
    f"padding.max_length={10**30}": "over the limit",
    "padding.max_length=null padding.min_width=1000000000": "limit of 1,000,000",
    "padding.multiple_of=1000000000": "limit of 1,000,000",
    "padding.max_length=null padding.buckets=[8,1000000000]": "limit of 1,000,000",
    "padding.batch_size=1000000000000": "limit of 30,000,000",
    "padding.eval.batch_tokens=1000000000000": "limit of 30,000,000",
    "-m seed=range(0,1000000000000)": "limit of 10,000",
    "-m seed=range(0,5,0)": "limit of 10,000",
    "-m seed=range(0,200) data.split_seed=range(0,200)": "limit of 10,000",
    "experiment=nest": "limit of 10,000",
    "experiment=loop": "limit of 10,000",
    "resume stored": "limit of 10,000",
    "compare stored": "limit of 10,000",
    "model.hidden=100000": "limit for this machine",
    "model.embedding=1000000000": "limit for this machine",
    "model.layers=10000000": "limit of 1,000",
    "predict stored --samples 1000000000000": "limit of 1,000,000",
    "samples.count=1000000000000": "to 1000000",
}


@pytest.mark.slow
def test_absurd_sizes_are_refused_under_a_cap_on_memory_and_time(reviews, tmp_path):
    files = {"conf/experiment/nest.yaml": NEST, "conf/experiment/loop.yaml": "a: &a [*a]", "stored/config.yaml": NEST}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    base = [*table(reviews), "logger=none", "trainer.accelerator=cpu"]
    commands = [line.split() + ([] if "stored" in line else base) for line in ABSURD]
    code = (
        "import json, resource, sys, support\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))\n"
        "print(json.dumps([vars(support.run(*command)) for command in json.loads(sys.argv[1])]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, json.dumps(commands)],
        env=os.environ | {"PYTHONPATH": f"{TESTS.parent}{os.pathsep}{HELPERS}"},
        cwd=tmp_path, capture_output=True, text=True, timeout=240,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    outcomes = dict(zip(ABSURD, json.loads(done.stdout), strict=True))
    assert not {line: told for line, told in outcomes.items() if told["code"] != 2 or ABSURD[line] not in told["err"]}


def test_an_unknown_key_is_told_without_our_classes(trained, new_rows, reviews):
    assert "data.txet is not a key. Did you mean 'data.text'" in refuse(
        "predict", trained.path, new_rows, "data.txet=a"
    )
    assert "trainer.cheese is not a key. Known:" in refuse(*table(reviews), "trainer.cheese=1")


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("optim.lrr=0.1", r"Did you mean '(.*?)'"),
        ("lr=0.1", r"Did you mean '(.*?)'"),
        ("padding=fixd", r"Did you mean '(.*?)'"),
        ("padding.side=lft", r"Did you mean '(.*?)'"),
        ("data.text=reveiw", r"Did you mean '(.*?)'"),
        ("data.text=review,title", r"write (\S+) for a list"),
    ],
)
def test_advice_works_when_it_is_pasted(reviews, mistake, advice):
    settings = [word for word in table(reviews) if not word.startswith(mistake.partition("=")[0] + "=")]
    offered = re.search(advice, refuse("inspect", *settings, mistake))[1]
    key, _, value = mistake.partition("=")
    mended = offered if "=" in offered else f"{offered}={value}" if "." in offered else f"{key}={offered}"
    succeed("inspect", *settings, *shlex.split(mended))


def test_the_command_offered_for_predictions_without_apostrophes_works(reviews, tmp_path):
    (tmp_path / "ids.csv").write_text(reviews.read_text().replace("\nn", "\n-n"))
    told = succeed(*table(tmp_path / "ids.csv"), *QUICK, f"hydra.run.dir={tmp_path / 'my run'}").err
    printed = succeed(*shlex.split(re.search("For a file without: python -m runner (.*)", told)[1])).out
    stored = read_csv(tmp_path / "my run" / "predictions.csv")
    assert [f"'{row['id']}" for row in csv.DictReader(io.StringIO(printed))] == [row["id"] for row in stored]


def test_a_callback_of_the_other_lightning_is_told_which_import_to_change(reviews):
    told = refuse(*table(reviews), "+callbacks.timer._target_=lightning.pytorch.callbacks.Timer", "--cfg")
    assert "to `pytorch_lightning`" in told
    succeed(*table(reviews), "+callbacks.timer._target_=pytorch_lightning.callbacks.Timer", "--cfg")
