"""No command loses the user's work, and absurd settings are refused at once."""

import csv
import io
import os
import shutil
import stat
import tracemalloc
from contextlib import redirect_stdout

import pytest
from support import TINY, read_csv, refuse, succeed, table, train, write_reviews

from runner.__main__ import main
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
