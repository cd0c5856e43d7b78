"""The manual's commands, run as they are written.

A block that starts with `# file: NAME` is saved, a `python` block is run, and so are the lines of an `sh` block.
Commands that need a download or a GPU stand in `console` blocks.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from pages import check_tutorial, repeat_some_rows, steps
from support import TESTS, read_csv, succeed

import runner
from docs import reference
from runner.runs.folder import RunFolder
from runner.tasks.kinds import KINDS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Names that look like keys: attributes of Lightning's Trainer, and the keys of a user's own model and objective.
NOT_IN_CONF = {
    *("trainer.callback_metrics", "trainer.is_last_batch", "trainer.num_training_batches"),
    *("model._target_", "model.width", "objective._target_", "objective.most"),
}


@pytest.fixture(scope="module")
def known_keys():
    settings = [setting for group in reference.settings_by_group().values() for setting in group]
    return {".".join(setting.key.split(".")[:2]) for setting in settings}


@pytest.fixture
def follow(reviews, tmp_path, monkeypatch):
    """A newcomer's folder, with small stand-ins for the named data sets."""
    rows = read_csv(reviews)[:40]
    labels = "toxic,severe_toxic,obscene,threat,insult,identity_hate"
    files = {
        "new.csv": "review\ngood value\nbad fit\n",
        "data/toxic/train.csv": f"id,comment_text,{labels}\n"
        + "".join(f"{r['id']},{r['review']}{(',' + r['long']) * 6}\n" for r in rows),
        "molecules.smi": "".join(f"{'C' * n}{end}\n" for n in range(1, 8) for end in ("O", "N", "Cl")),
        "books.txt": "".join(f"{row['review']}\n" for row in rows),
        "news.jsonl": "".join(f'{{"body": "{row["review"]} news", "date": 1}}\n' for row in rows),
        "sentences.conll": "".join(f"to O\ntown{n} B-LOC\n\n" for n in range(20)),
        "notes.txt": "Fly to New York\n",
        "clips.tsv": "path\tsentence\n" + "".join(f"{n}.wav\t{'abc'[n % 3]}\n" for n in range(12)),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for n in range(12):
        soundfile.write(tmp_path / f"{n}.wav", 0.1 * np.sin(np.arange(1600) * (n + 1) / 9), 16000)
    (tmp_path / "reviews.csv").write_text("".join(reviews.read_text().splitlines(keepends=True)[:61]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("RUNNER_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("RUNNER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr("runner.training.settings._AUTO_EPOCHS", (2, 2))
    monkeypatch.setattr("runner.training.settings._MOST_EPOCHS_FOR_STEPS", 2)

    def follow(page, shortened=("", "")):
        """Return what each command printed. `shortened` is a text in the commands, and a cheaper one in its place."""
        printed = []
        for language, step in steps(ROOT / page, tmp_path):
            if language == "python":
                exec(step, {})
            elif step.startswith("python -m runner"):
                printed.append(succeed(*shlex.split(step.replace(*shortened), comments=True)[3:]).out)
            else:
                command = step.replace("python ", f"{shlex.quote(sys.executable)} ")
                printed.append(subprocess.check_output(command, shell=True, text=True))
        return printed

    yield follow
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]
    shutil.rmtree(tmp_path / "outputs", ignore_errors=True)


# These pages have tests of their own below.
CHECKED_CLOSELY = {"tutorial", "refresh", "python", "extending", "lightning", "config"}
OTHERS_WITH_COMMANDS = [page for page in PAGES if page.stem not in CHECKED_CLOSELY and "```sh" in page.read_text()]


@pytest.mark.parametrize(
    "page",
    OTHERS_WITH_COMMANDS,
    ids=lambda page: page.name,
)
def test_the_commands_run(follow, page):
    assert follow(page)


def test_from_a_csv_through_audit_and_search_to_an_onnx_folder(follow):
    repeat_some_rows(Path("reviews.csv"))
    few = "search.trials=2 search.cuts=1 search.finalists=1 search.confirm_seeds=2"
    check_tutorial(Path.cwd(), follow("docs/tutorial.md", shortened=("search.trials=9", few)))


@pytest.mark.slow
def test_a_transform_of_ones_own(follow):
    follow("docs/refresh.md")
    folder = RunFolder("outputs/halves")
    items = [point["refresh/items"] for point in folder.metrics() if "refresh/items" in point]
    assert len(items) == 2 and min(items) > folder.results()["data/train_rows"]


def test_training_from_python(follow, capsys):
    follow("docs/python.md")
    assert "torch.Size" in capsys.readouterr().out


def test_a_padding_strategy_and_a_task_of_ones_own(follow):
    follow("docs/extending.md")
    assert RunFolder("outputs/powers").results()["padding/share"] > 0.2
    folder, prices = RunFolder("outputs/ceiling"), {row["id"]: float(row["price"]) for row in read_csv("reviews.csv")}
    covered = [prices[row["id"]] <= float(row["price"]) for row in read_csv(folder.predictions_file)]
    assert folder.results()["test/coverage"] == np.mean(covered)


@pytest.mark.slow
def test_a_lightning_module_and_its_config_are_taken_over(follow):
    follow("docs/lightning.md")
    before = read_csv("outputs/before/version_0/metrics.csv")
    after = RunFolder("outputs/after").metrics()
    for points in (before, after):
        assert len([point for point in points if point.get("head_norm")]) == 3
        losses = [float(point["val/loss"]) for point in points if point.get("val/loss")]
        assert len(set(losses)) == 3
    assert [RunFolder(f"outputs/rates/{job}").config()["optim"]["lr"] for job in (0, 1)] == [0.01, 0.1]


def test_the_public_names_are_those_listed():
    page = (ROOT / "docs" / "python.md").read_text()
    listed = set(re.findall(r"`runner\.(\w+)", page))
    assert listed == {"train", "datamodule", "load", "tasks", "__version__", *runner._HOMES}
    assert all(getattr(runner, name) for name in listed)
    tasks = re.findall(r"`(\w+)`", re.search(r"`runner\.tasks`(.*?)\.\n", page, re.DOTALL)[1])
    assert set(tasks) == {kind.task.rpartition(".")[2] for kind in KINDS.values()}


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert set(re.findall(r"\(docs/(\w+\.md)", table)) == {page.name for page in PAGES[1:]}


def test_the_pages_that_the_code_names_exist():
    files = [file for name in ("conf", "runner", "benchmarks") for file in (ROOT / name).rglob("*")]
    texts = [file.read_text("utf-8") for file in files if file.suffix in (".py", ".yaml")]
    named = {name for text in texts for name in re.findall(r"docs/(\w+\.md)", text)}
    assert named and named <= {page.name for page in PAGES}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_key_that_a_page_names_exists(page, known_keys):
    groups = "|".join({key.partition(".")[0] for key in known_keys} - {"callbacks"})
    named = set(re.findall(rf"[`' ]((?:{groups})\.(?!(?:csv|json|onnx|py)`)\w+)[`=]", page.read_text()))
    assert named - NOT_IN_CONF <= known_keys


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_config_reference_is_up_to_date(follow):
    assert reference.PAGE.read_text("utf-8") == reference.page(), "Run `make docs`."
    assert len(follow("docs/config.md")) == 1


def test_the_reference_takes_a_keys_comment_and_refuses_a_key_without_one(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text(
        "# The file.\nbare: 1\nwidth: ${suggested:w,8}  # Beside.\nlora:\n  # Two lines\n  # above.\n  rank: []\n"
    )
    bare, *others = settings = list(reference.read_settings(file, "model."))
    assert [(each.key, reference.default_of(each, settings), each.meaning) for each in others] == [
        ("model.width", "`8`†", "Beside."),
        ("model.lora.rank", "`[]`", "Two lines above."),
    ]
    with pytest.raises(ValueError, match="model.bare in mine.yaml"):
        reference.explained([bare, *others])
