"""A run stays with the commits of its model and its data, on a stand-in for the hub whose main branch moves on."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import safetensors
from contract_cases import make_rows
from support import PATHS, read_csv
from tiny_checkpoints import write_checkpoint

from runner.runs.folder import RunFolder

# The hub's client reads its address once, at import, so the commands get a process of their own.
SESSION = """
import json, sys, datasets
from support import run

datasets.config.USE_PARQUET_EXPORT = False  # that service has another address than the stand-in
for line in sys.stdin:
    print(json.dumps(vars(run(*json.loads(line)))), flush=True)
"""
FIRST, SECOND = "a" * 40, "b" * 40


def commit_to_main(server, commit, folder, seed):
    write_checkpoint(folder, "llama", "AutoModelForCausalLM", initializer_range=0.3 + seed / 2)
    model = {file.name: file.read_bytes() for file in folder.iterdir()}
    rows = "".join(json.dumps({"text": row.text}) + "\n" for row in make_rows(seed=seed))
    data = {"README.md": b"Lines", "train.jsonl": rows.encode()}
    server.head = commit
    for api, repo, files in ("models/owner/net", "owner/net", model), ("datasets/owner/lines",) * 2 + (data,):
        tree = [{"type": "file", "path": name, "size": len(body), "oid": commit} for name, body in files.items()]
        info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        answers = {"": info, f"/revision/{commit}": info, f"/tree/{commit}": tree, f"/paths-info/{commit}": tree}
        server.files |= {f"/api/{api}{route}": json.dumps(answer).encode() for route, answer in answers.items()}
        for revision in "main", commit:
            server.files |= {f"/{repo}/resolve/{revision}/{name}": body for name, body in files.items()}


@pytest.fixture
def command(server, tmp_path):
    hub = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}
    hub |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_DATASETS_CACHE": str(tmp_path / "datasets"), "PYTHONPATH": PATHS}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SESSION], env=os.environ | hub, **pipes) as session:

        def succeed(*arguments):
            print(json.dumps([*map(str, arguments)]), file=session.stdin, flush=True)
            outcome = json.loads(session.stdout.readline())
            assert outcome["code"] == 0, outcome["err"]

        yield succeed


def test_a_lora_run_on_a_stream_resumes_loads_and_exports_after_new_commits(server, command, tmp_path):
    commit_to_main(server, FIRST, tmp_path / "first", seed=0)
    settings = ["data=text", "data.path=owner/lines", "model=pretrained", "model.name=owner/net", "model.lora.rank=2"]
    settings += ["trainer.max_epochs=2", "optim.lr=0.01", "samples.count=0", "logger=none", "trainer.accelerator=cpu"]
    run, killed, later = (RunFolder(tmp_path / name) for name in ("run", "killed", "later"))
    copy = f"callbacks.copy={{_target_: own_copies.CopyOnce, source: '{run.path}', copy: '{killed.path}'}}"
    command(*settings, copy, f"hydra.run.dir={run.path}")
    assert run.results()["hub/models/owner/net"] == run.results()["hub/datasets/owner/lines"] == FIRST
    with safetensors.safe_open(run.model_dir / "model.safetensors", "numpy") as stored:
        assert {".lora_" in name for name in stored.keys()} == {True}  # noqa: SIM118

    commit_to_main(server, SECOND, tmp_path / "second", seed=1)
    shutil.rmtree(tmp_path / "hub")
    command("resume", killed.path)
    assert killed.results()["weights/digest"] == run.results()["weights/digest"]
    command("predict", run.model_dir, "--out", tmp_path / "again.csv")
    again, in_run = (
        [float(row["loss"]) for row in read_csv(file)] for file in (tmp_path / "again.csv", run.predictions_file)
    )
    assert again == pytest.approx(in_run, abs=1e-5)
    command("export", run.path, "--adapter", "--out", tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["revision"] == FIRST
    command(*settings, "trainer.max_epochs=0", f"hydra.run.dir={later.path}")
    assert later.results()["hub/models/owner/net"] == later.results()["hub/datasets/owner/lines"] == SECOND
