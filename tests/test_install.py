import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pages import check_tutorial, repeat_some_rows, steps
from support import TESTS, slow_but

from runner.runs.folder import RunFolder


def needed_by(requirements, found):
    """The installed distributions that these requirements bring, as pip would resolve them."""
    for requirement, extras in requirements:
        requirement = Requirement(requirement)
        wanted = not requirement.marker or any(requirement.marker.evaluate({"extra": each}) for each in ("", *extras))
        key = canonicalize_name(requirement.name), frozenset(requirement.extras)
        if wanted and key not in found:
            found[key] = metadata.distribution(requirement.name)
            needed_by([(each, requirement.extras) for each in found[key].requires or []], found)
    return found


def install(home, extras=()):
    """Make an environment with the built wheel and only what it requires. Those are links, which spares a download."""
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", home], cwd=TESTS.parent, check=True
    )
    venv.create(home / "env", symlinks=True)
    python, (wheel,) = home / "env" / "bin" / "python", home.glob("*.whl")
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", "--no-index", wheel]
    subprocess.run(pip, check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home / "env"}))
    (own,) = metadata.distributions(path=[str(packages)])
    for distribution in needed_by([(each, extras) for each in own.requires], {}).values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    (home / "work").mkdir()

    def execute(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        environment |= {"HF_HUB_OFFLINE": "1", "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
        return subprocess.run(command, cwd=home / "work", env=environment, capture_output=True, text=True, timeout=600)

    return home / "work", execute


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    work, execute = install(tmp_path_factory.mktemp("installed"))
    return work, partial(execute, "python", "-m", "runner")


@pytest.mark.slow
def test_the_tutorial_runs_from_the_wheel_as_it_is_written(tmp_path, reviews):
    work, execute = install(tmp_path, extras=("search", "onnx"))
    assert execute("python", "-c", "import runner; print(runner.__file__)").stdout.startswith(str(tmp_path / "env"))
    repeat_some_rows(shutil.copy(reviews, work / "reviews.csv"))
    (work / "new.csv").write_text("review\ngood value\nbad fit\n")
    printed = []
    for _, command in steps(TESTS.parent / "docs" / "tutorial.md", work):
        outcome = execute("sh", "-c", command)
        assert outcome.returncode == 0, f"{command}\n{outcome.stderr}"
        printed.append(outcome.stdout)
    check_tutorial(work, printed)


@pytest.mark.slow
def test_the_headline_command_runs_from_the_wheel_with_a_users_conf_and_module(installed):
    work, launch = installed
    (work / "conf" / "refresh").mkdir(parents=True)
    (work / "conf" / "refresh" / "mine.yaml").write_text("defaults: [never, _self_]\ntransforms: [mine.twice]\n")
    (work / "mine.py").write_text("def twice(row, rng):\n    return [row, row]\n")
    outcome = launch("data=toxic", "padding=bucketed", "refresh=mine", "data.limit=200", "trainer.max_epochs=1")
    assert outcome.returncode == 0, outcome.stderr
    assert "W&B is offline" in outcome.stderr and "Warning" not in outcome.stderr
    (folder,) = map(RunFolder, (work / "outputs").iterdir())
    assert folder.results()["data/origin"] == "sample"
    assert folder.metrics()[0]["refresh/items"] == 2 * folder.results()["data/train_rows"]
    assert launch("compare", "outputs", "--out", "report.html").returncode == 0
    assert launch("--version").stdout == f"runner {folder.results()['version/runner']}\n"


@pytest.mark.parametrize(
    ("arguments", "extra"),
    slow_but(
        [
            (["data=smiles"], "smiles"),
            (["tokenizer=spacy"], "spacy"),
            (["model=pretrained", "model.name=a/b"], "pretrained"),
            (["data=audio", "data.path=clips.csv"], "audio"),
            (["-m", "hydra/launcher=joblib", "seed=0,1"], "hydra-joblib-launcher"),
            (["-m", "cluster=slurm", "seed=0,1"], "hydra-submitit-launcher"),
            (["workspace", "--dry-run"], "workspace"),
        ],
        (["-m", "cluster=slurm", "seed=0,1"], "hydra-submitit-launcher"),
    ),
)
def test_a_missing_extra_gives_its_install_line(installed, arguments, extra):
    work, launch = installed
    (work / "clips.csv").write_text("path,sentence\nclips.csv,a\nclips.csv,b\n")
    outcome, line = launch(*arguments), extra if "-" in extra else f"'.[{extra}]'"
    assert outcome.returncode == 2 and f"pip install {line}" in outcome.stderr, outcome.stderr
