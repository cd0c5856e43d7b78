"""What a reader does with a page of the manual."""

import json
import re
from pathlib import Path

import pytest
from support import read_csv

import runner
from runner.runs.folder import RunFolder


def steps(page, folder):
    """Save the blocks that start with `# file: NAME`, and yield ("python", a block) and ("sh", a command) in order."""
    for language, block in re.findall(r"```(\w*)\n(.*?)```", Path(page).read_text("utf-8"), re.DOTALL):
        if name := re.match(r"# file: (\S+)\n", block):
            (folder / name[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / name[1]).write_text(block[name.end() :])
        elif language == "python":
            yield language, block
        elif language == "sh":
            yield from ((language, line) for line in block.replace("\\\n", " ").splitlines())


def repeat_some_rows(file):
    """Give the audit something to find."""
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(lines + [f"again_{line}" for line in lines[1:7]]))


def check_tutorial(folder, printed):
    """Check what the tutorial left in the reader's folder, and what its commands printed."""
    listed = {row["id"] for row in read_csv(folder / "issues.csv") if row["split"] == "train"}
    first, best = (RunFolder(folder / "outputs" / name) for name in ("stars", "best"))
    assert listed and best.results()["data/train_rows"] == first.results()["data/train_rows"] - len(listed)
    assert best.results()["data/test_digest"] == first.results()["data/test_digest"]
    assert re.search("better|worse|cannot tell", printed[4]) and (folder / "report.html").is_file()
    search = json.loads((folder / "outputs" / "search" / "search.json").read_text())
    assert search["confirmed"]["verdict"] in ("better", "worse", "cannot tell")
    assert best.config()["optim"]["lr"] == search["best"]["optim.lr"]
    assert [list(row) for row in read_csv(folder / "predictions.csv")] == [["id", "1", "2", "4", "5"]] * 2
    assert json.loads(printed[-1]) == pytest.approx(runner.load(best.path).predict(["A fine lamp."])[0], abs=1e-4)
