import csv
import json
import shutil
import signal

import psutil
import pytest
import torch
from failing_disk import failing_at
from forks import Forked, fork_server, forked
from support import TINY, inspect, read_csv, refuse, repeatable, run, slow_but, succeed, table, train

from runner.runs.folder import RunFolder

# What is written, how many writes of it go well first, and the bytes that fit.
WRITES = {
    "cache": ("/tokens/", 0, 200),
    "checkpoint": (".last.ckpt.", 2, 5000),
    "results": (".results.json.", 1, 500),
    "metrics": ("metrics.jsonl", 3, 700),
    "weights": ("/.model.", 0, 4000),
    "predictions": (".predictions.csv.", 0, 100),
}


def settings(reviews, home):
    steps = [
        "trainer.max_epochs=2",
        "padding.batch_size=16",
        "checkpoint.every_n_steps=2",
        "trainer.log_every_n_steps=2",
    ]
    return [*table(reviews), *TINY, *steps, f"cache_dir={home / 'cache'}", f"hydra.run.dir={home / 'run'}"]


@pytest.fixture(scope="module")
def undisturbed(reviews, tmp_path_factory):
    home = tmp_path_factory.mktemp("undisturbed")
    succeed(*settings(reviews, home))
    return RunFolder(home / "run")


@pytest.fixture(autouse=True)
def no_child_is_left():
    fork_server()
    before = set(psutil.Process().children(recursive=True))
    yield
    left = set(psutil.Process().children(recursive=True)) - before
    assert [each.cmdline() for each in left if "resource_tracker" not in " ".join(each.cmdline())] == []


def assert_whole_and_goes_on(reviews, home, undisturbed):
    folder = RunFolder(home / "run")
    assert folder.results().get("status") != "finished"
    for checkpoint in folder.path.glob("checkpoints/*.ckpt"):
        assert torch.load(checkpoint, weights_only=True)["state_dict"]
    succeed(*(["resume", folder.path] if folder.exists() else settings(reviews, home)))
    assert repeatable(folder.results()) == repeatable(undisturbed.results())
    assert repeatable(folder.metrics()) == repeatable(undisturbed.metrics())
    assert folder.predictions_file.read_bytes() == undisturbed.predictions_file.read_bytes()
    assert list(home.rglob("*.draft")) == []


@pytest.mark.parametrize("full", slow_but([True, False], True), ids=["full", "read_only"])
@pytest.mark.parametrize("what", WRITES)
def test_a_failed_write_is_explained_and_the_run_goes_on_later(reviews, undisturbed, tmp_path, what, full):
    name, skip, room = WRITES[what]
    with failing_at(name, skip, room if full else None):
        outcome = run(*settings(reviews, tmp_path))
    assert outcome.code == (2 if what == "cache" else 1), outcome.err
    assert "Cannot write" in outcome.err and str(tmp_path) in outcome.err.splitlines()[-1]
    assert_whole_and_goes_on(reviews, tmp_path, undisturbed)


@pytest.mark.parametrize("what", slow_but(["cache", "checkpoint", "results"], "checkpoint"))
def test_a_kill_in_the_middle_of_a_write_loses_nothing(reviews, undisturbed, tmp_path, what):
    assert forked(*WRITES[what], *settings(reviews, tmp_path), module="failing_disk").code == -signal.SIGXFSZ
    assert list(tmp_path.rglob("*.draft"))
    assert_whole_and_goes_on(reviews, tmp_path, undisturbed)


@pytest.mark.parametrize("damage", [lambda data: data[:-4], lambda data: data[::-1]], ids=["truncated", "corrupt"])
def test_a_damaged_cache_entry_is_built_again(reviews, undisturbed, tmp_path, damage):
    shutil.copytree(undisturbed.path.parent / "cache", tmp_path / "cache")
    files = [each for each in (tmp_path / "cache").glob("*/*/*") if each.name != "checksums.json"]
    for file in files:
        file.write_bytes(damage(file.read_bytes()))
    assert succeed(*settings(reviews, tmp_path)).err.count("is damaged") == len({each.parent for each in files})
    assert repeatable(RunFolder(tmp_path / "run").results()) == repeatable(undisturbed.results())


def test_two_launches_at_once_share_a_cold_cache(reviews, undisturbed, tmp_path):
    processes = [Forked(*settings(reviews, tmp_path / name), f"cache_dir={tmp_path / 'cache'}") for name in "ab"]
    for process, name in zip(processes, "ab", strict=True):
        outcome = process.outcome()
        assert outcome.code == 0 and "damaged" not in outcome.err, outcome.err
        assert repeatable(RunFolder(tmp_path / name / "run").results()) == repeatable(undisturbed.results())
    entries = [
        {each.parent.name for each in (home / "cache").glob("*/*/*")} for home in (tmp_path, undisturbed.path.parent)
    ]
    assert entries[0] == entries[1]


def test_the_cache_is_keyed_by_what_affects_it_and_can_be_cleared(reviews, tmp_path):
    def entries(*more):
        succeed(
            *table(reviews),
            *TINY,
            "trainer.max_steps=1",
            f"cache_dir={tmp_path}",
            f"hydra.run.dir={tmp_path / str(more)}",
            *more,
        )
        return len(list(tmp_path.glob("tokens/*/checksums.json")))

    first = entries()
    assert entries("seed=1", "padding=fixed", "padding.max_length=9", "model=lstm") == first
    assert entries("tokenizer.vocab_size=20") == 2 * first
    assert entries("data.split_seed=1") == 3 * first
    assert f"tokens: {3 * first} entries" in succeed("cache", f"cache_dir={tmp_path}").out
    succeed("cache", "--clear", f"cache_dir={tmp_path}")
    assert "tokens: 0 entries" in succeed("cache", f"cache_dir={tmp_path}").out
    assert (tmp_path / "()" / "results.json").exists()


def test_a_data_file_that_changes_under_a_run_does_not_change_it(reviews, undisturbed, tmp_path):
    data = shutil.copy(reviews, tmp_path / "data.csv")
    succeed(*settings(data, tmp_path), f"refresh.batch_transforms=[{{_target_:own_code.empty_file,path:'{data}'}}]")
    assert data.read_text() == ""
    assert RunFolder(tmp_path / "run").results()["weights/digest"] == undisturbed.results()["weights/digest"]


def test_a_loss_that_turns_nan_names_its_step_and_rows_and_keeps_the_last_good_checkpoint(reviews, tmp_path):
    model = [*TINY, "data.numeric=weight", "padding.batch_size=4"]
    notes = f"refresh.batch_transforms=[{{_target_:own_batch_code.note_rows,path:'{tmp_path / 'rows'}'}},"
    notes += "{_target_:own_models.poison,step:5}]"
    outcome = run(*table(reviews), *model, notes, "checkpoint.every_n_steps=1", f"hydra.run.dir={tmp_path / 'run'}")
    fifth = json.loads((tmp_path / "rows").read_text().splitlines()[4])
    assert outcome.code == 1 and "nan at step 5 " in outcome.err and ", ".join(fifth["ids"]) in outcome.err
    folder = RunFolder(tmp_path / "run")
    checkpoint = torch.load(folder.last_checkpoint, weights_only=True)
    assert checkpoint["global_step"] == 4 and all(each.isfinite().all() for each in checkpoint["state_dict"].values())
    assert folder.results()["status"] == "failed"


def written(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([["review", "mood"], *rows])
    return path


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no rows"),
        ([["fine", "happy"]], "only the label 'happy'"),
        ([[f"text {n}", "happy"] for n in range(30)], "only the label 'happy'"),
        ([[" " * (n % 2), n % 2] for n in range(30)], "every cell of 'review' is empty"),
        ([["fine", "happy"], ["poor", "sad"]], "is no row at all"),
    ],
    ids=["no_rows", "one_row", "one_class", "empty_texts", "two_rows"],
)
def test_data_with_nothing_to_learn_is_refused(tmp_path, rows, message):
    assert message in refuse(*table(written(tmp_path / "data.csv", rows)), *TINY, f"hydra.run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_splits_smaller_than_a_batch_train(reviews, tmp_path):
    folder = train(tmp_path, *table(reviews), *TINY, "padding.batch_size=1000", "trainer.max_epochs=2")
    assert folder.results()["progress/steps"] == 2
    assert len(read_csv(folder.predictions_file)) == folder.results()["data/test_rows"] == 12


@pytest.mark.slow
def test_a_50_mb_cell_trains_on_its_first_tokens(tmp_path):
    rows = [[f"text {n}" if n != 3 else "a_long_word " * 4_200_000, n % 2] for n in range(30)]
    data = [*table(written(tmp_path / "data.csv", rows)), "data.val_size=0", "data.test_size=0"]
    results = train(tmp_path / "run", *data, *TINY, "trainer.max_epochs=1").results()
    assert results["padding/truncated_share"] == pytest.approx(1 / 30)


def test_text_from_the_data_cannot_drive_the_terminal_or_a_spreadsheet(tmp_path):
    labels = ["=cmd()", "\x1b[2J[bold]"]
    data = written(tmp_path / "data.csv", [[f"=1+{n} \x1b]0;title\x07 [/red]", labels[n % 2]] for n in range(40)])
    outcomes = [
        succeed("inspect", *table(data)),
        succeed(
            *table(data),
            *TINY,
            "refresh=augment",
            "refresh.workers=0",
            "trainer.max_epochs=1",
            f"hydra.run.dir={tmp_path / 'run'}",
        ),
    ]
    assert all("\x1b" not in each.out + each.err and "[/red]" in each.out + each.err for each in outcomes)
    assert inspect(*table(data))["labels"] == sorted(labels)
    for name in ("predictions.csv", "worst.csv"):
        cells = [cell for row in read_csv(tmp_path / "run" / name) for cell in (*row, *row.values())]
        assert any(cell.startswith("'=") for cell in cells) and not any(cell.startswith("=") for cell in cells)


def test_a_folder_that_is_no_run_keeps_its_files(reviews, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "net.py").write_text("mine")
    assert "holds model" in refuse(*table(reviews), *TINY, f"hydra.run.dir={tmp_path}")
    assert [each.name for each in tmp_path.rglob("*")] == ["model", "net.py"]


def test_the_scores_are_those_of_the_checkpoint_that_is_tested(reviews, undisturbed, tmp_path):
    """As after a resume that was not exact, which leaves a best.ckpt that the last one does not know."""
    other = train(tmp_path / "other", *settings(reviews, tmp_path)[:-1], "seed=1")
    folder = RunFolder(shutil.copytree(undisturbed.path, tmp_path / "run"))
    shutil.copy(other.best_checkpoint, folder.best_checkpoint)
    folder.write_results(folder.results() | {"status": "running", "memory/peak_mb": 1e6})
    succeed("resume", folder.path)
    for key in ("val/loss", "test/loss", "best/step"):
        assert folder.results()[key] == other.results()[key]
    assert folder.results()["memory/peak_mb"] == 1e6
