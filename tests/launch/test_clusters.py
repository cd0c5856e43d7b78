import os
import signal
import subprocess
import sys

import pytest
import yaml
from rank_support import LOOPBACK, assert_same_run, free_port, succeed_as_ranks
from support import PATHS, TINY, refuse, repeatable, succeed, table, train

from runner.runs.folder import RunFolder
from runner.training.ranks.group import Topology, find_topology


def brief(reviews):
    return [
        *table(reviews),
        *TINY,
        "padding.batch_size=7",
        "trainer.max_epochs=2",
        "refresh.batch_transforms=[own_batch_code.disturb_ranks]",
    ]


@pytest.fixture(scope="module")
def on_one_node(reviews, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_node")
    succeed_as_ranks(2, *brief(reviews), f"hydra.run.dir={folder}")
    return RunFolder(folder)


@pytest.mark.slow
def test_two_torchrun_nodes_finish_one_run(reviews, on_one_node, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={node}", "-m", "runner", *brief(reviews)],
            cwd=tmp_path, env={**os.environ, **LOOPBACK, "PYTHONPATH": PATHS},
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        )
        for node in (0, 1)
    ]  # fmt: skip
    try:
        said = [node.communicate(timeout=300)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], said
    (folder,) = map(RunFolder, (tmp_path / "outputs").iterdir())
    assert str(folder.path) in said[0] and "Finished" not in said[1]
    assert (folder.config()["trainer"]["num_nodes"], folder.config()["trainer"]["devices"]) == (2, 1)
    assert_same_run(folder, on_one_node)


def test_a_sweep_runs_through_submitits_local_executor(reviews, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PYTHONPATH", PATHS)
    outcome = succeed("-m", *brief(reviews), "cluster=local", "seed=0,1", f"hydra.sweep.dir={tmp_path / 'sweep'}")
    assert "95% interval" in outcome.out
    alone = train(tmp_path / "alone", *brief(reviews), "seed=1")
    assert repeatable(RunFolder(tmp_path / "sweep" / "1").results()) == repeatable(alone.results())


# Just enough of SLURM for one job on two nodes. The first attempt is pre-empted; scontrol has it run again.
STAND_INS = {
    "sbatch": """cp "$1" "$HERE/script.sh"
        export SLURM_JOB_ID=77
        (sleep 1; DISTURB=$PREEMPTION bash "$HERE/script.sh"; [ -f "$HERE/requeued" ] && bash "$HERE/script.sh"
         touch "$HERE/over") > "$HERE/log" 2>&1 &
        echo Submitted batch job 77""",
    "srun": """shift 5
        export SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2
        export SLURM_LOCALID=0 SLURM_STEP_NODELIST=127.0.0.1
        SLURM_PROCID=1 "$@" & second=$!
        SLURM_PROCID=0 "$@" || kill -9 $second
        wait""",
    "scontrol": 'echo "$@" > "$HERE/requeued"',
    "sacct": """echo 'JobID|State|NodeList'; [ -f "$HERE/over" ] && echo '77|COMPLETED|here'; true""",
}


@pytest.mark.slow
def test_the_slurm_preset_asks_for_the_right_job_and_resumes_after_preemption(
    reviews, on_one_node, tmp_path, monkeypatch
):
    pytest.importorskip("submitit")
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": PATHS, "HERE": tmp_path,
        "GLOO_SOCKET_IFNAME": LOOPBACK["GLOO_SOCKET_IFNAME"], "PREEMPTION": f"parents {signal.SIGUSR2} 0 3",
        "MASTER_PORT": free_port(), "CUDA_VISIBLE_DEVICES": "",
    }  # fmt: skip
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    settings = [each for each in brief(reviews) if each != "trainer.accelerator=cpu"]
    succeed(
        "-m", *settings, "cluster=slurm", "trainer=default", "trainer.num_nodes=2", "hydra.launcher.partition=long",
        f"hydra.sweep.dir={tmp_path / 'sweep'}", "trainer.precision=32",
    )  # fmt: skip
    lines = (tmp_path / "script.sh").read_text().splitlines()
    wanted = "nodes=2 ntasks-per-node=1 gpus-per-node=1 cpus-per-task=8 partition=long time=240 signal=USR2@300 requeue"
    assert {f"#SBATCH --{flag}" for flag in wanted.split()} <= set(lines)
    log = (tmp_path / "log").read_text()
    assert (tmp_path / "requeued").read_text().strip() == "requeue 77" and "after step 3" in log, log
    assert_same_run(RunFolder(tmp_path / "sweep" / "0"), on_one_node)


@pytest.mark.parametrize("cluster", ["slurm", "local"])
def test_cluster_presets_forbid_the_sample(cluster):
    pytest.importorskip("submitit")

    def data(*overrides):
        return yaml.safe_load(succeed("--cfg", f"cluster={cluster}", *overrides).out)["data"]

    assert data("data=toxic")["fallback"] == data("data=web_mix")["fallback"] == "error"
    assert data("data=toxic", "data.fallback=sample")["fallback"] == "sample"
    assert "fallback" not in data("data=mix", "data.sources.a.path=a.csv")  # which has no sample


@pytest.mark.parametrize(
    ("mistake", "told"),
    [
        ([], "Add -m"),
        (["-m", "trainer.devices=1,4"], "hydra.launcher.gpus_per_node=4"),
        (["-m", "trainer=ddp"], "auto"),
        (["-m", "trainer=cpu"], "hydra.launcher.gpus_per_node=null"),
        (["-m", "hydra.launcher.nodes=2"], "trainer.num_nodes=1"),
        (["-m", "hydra.launcher.tasks_per_node=4"], "must be 1"),
    ],
)
def test_a_slurm_job_that_does_not_fit_its_request_is_never_submitted(reviews, tmp_path, monkeypatch, mistake, told):
    pytest.importorskip("submitit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))  # no sbatch, even on a cluster
    assert told in refuse(*table(reviews), "cluster=slurm", *mistake)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("SLURM_NTASKS=8 SLURM_PROCID=0", Topology()),  # an sbatch script, outside srun
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=1", Topology()),
        ("SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=2 SLURM_PROCID=6 SLURM_LOCALID=2", Topology(1, 2, 2, 4)),
        ("SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=3 SLURM_PROCID=2 SLURM_LOCALID=0", Topology(2, 3)),
        (
            "SLURM_STEP_NUM_TASKS=2 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4",
            Topology(1, 2, 1, 4),
        ),  # srun torchrun
    ],
)
def test_the_place_is_read_from_the_launchers_variables(monkeypatch, variables, place):
    for each in variables.split():
        monkeypatch.setenv(*each.split("="))
    assert find_topology() == place
