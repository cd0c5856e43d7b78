"""Ranks as torchrun would start them, and what tests of whole processes wait for and compare."""

import json
import os
import socket
import sys
import time

import psutil
from forks import forked, forked_together
from support import repeatable

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def as_ranks(count, *arguments, env=None, slurm=False):
    """Each rank's Outcome. {rank} in an argument is filled in."""
    shared, commands = {**LOOPBACK, "MASTER_PORT": free_port(), **(env or {})}, []
    for rank in range(count):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        if slurm:
            place = {
                "SLURM_PROCID": rank,
                "SLURM_LOCALID": rank,
                "SLURM_STEP_NUM_TASKS": count,
                "SLURM_STEP_NUM_NODES": 1,
            }
        commands.append(([str(each).replace("{rank}", str(rank)) for each in arguments], shared | place))
    return forked_together(commands)


def succeed_as_ranks(count, *arguments, **options):
    outcomes = as_ranks(count, *arguments, **options)
    assert [each.code for each in outcomes] == [0] * count, "\n".join(each.err for each in outcomes)
    return outcomes


def assert_same_run(folder, other):
    assert folder.results()["status"] == "finished"
    assert repeatable(folder.results()) == repeatable(other.results())
    assert repeatable(folder.metrics()) == repeatable(other.metrics())
    assert folder.predictions_file.read_bytes() == other.predictions_file.read_bytes()
    steps = [point["step"] for point in folder.metrics()]
    assert steps == sorted(set(steps))


def session_ends(leader, seconds=15):
    """Are all the processes gone that `support.start` led to?"""

    def is_member(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE and os.getsid(process.pid) == leader.pid
        except (OSError, psutil.Error):
            return False

    return wait_until(lambda: not any(map(is_member, psutil.process_iter())), seconds)


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.2)
    return condition()


def wandb_records(run_folder):
    """What W&B's own reader finds in a run's file."""
    outcome = forked("leet", "inspect", "--json", run_folder, module="wandb")
    assert outcome.code == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]
