"""What the rows of one sitting share, and how contenders take turns."""

import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from joblib.externals.loky import ProcessPoolExecutor

from benchmarks.report import Sample, Samples, number
from runner.training.process import ask_for_huge_pages

T = TypeVar("T")


@dataclass
class Call:
    """`function(repeat, **arguments)` in a process of its own, which serves all repeats and idles between them.

    So imports are paid for once, and no contender's libraries, threads or allocator settings reach another.
    """

    function: str  # module:name under `benchmarks`
    arguments: dict[str, Any]
    threads: int | None = None


@dataclass
class Sitting:
    data: Path
    scratch: Path
    repeats: int
    threads: int
    device: str  # of the training rows
    quick: bool = False
    short: bool = False
    bf16: bool = False  # whether the device has it, and so the product's default trains pretrained models in it

    def size(self, full: T, quick: T, short: T | None = None) -> T:
        return quick if self.quick else short if self.short and short is not None else full

    @property
    def log(self) -> Path:
        """Where the contenders' own output goes."""
        return self.scratch / "output.log"

    def in_turn(self, contenders: Mapping[str, Call | Callable[[int], Sample]]) -> Samples:
        """Every other repeat runs backwards, so that no contender always follows the same one."""
        samples: Samples = {name: [] for name in contenders}
        with ExitStack() as stack:
            pools = {name: self._start(each, stack) for name, each in contenders.items() if isinstance(each, Call)}
            wait([pool.submit(_import, contenders[name]) for name, pool in pools.items()])  # side by side, untimed
            for repeat in range(self.repeats):
                for name in reversed(samples) if repeat % 2 else samples:
                    take = contenders[name]
                    sample = (
                        pools[name].submit(_call, take, repeat).result() if isinstance(take, Call) else take(repeat)
                    )
                    samples[name].append(sample)
                    shown = ", ".join(f"{key} {number(each)}" for key, each in sample.items() if type(each) is float)
                    print(f"  {repeat + 1}/{self.repeats} {name}: {shown}", file=sys.stderr, flush=True)
        return samples

    def _start(self, call: Call, stack: ExitStack) -> ProcessPoolExecutor:
        environment = {"OMP_NUM_THREADS": str(call.threads or self.threads)}
        pool = ProcessPoolExecutor(1, initializer=_set_up, initargs=(self.log, call), env=environment)
        stack.callback(pool.shutdown)
        return pool


def _set_up(log: Path, call: Call) -> None:
    if call.function.startswith("ours."):
        ask_for_huge_pages()  # as `python -m runner` does
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _import(call: Call) -> None:
    pkgutil.resolve_name(f"benchmarks.{call.function}")


def _call(call: Call, repeat: int) -> Sample:
    return pkgutil.resolve_name(f"benchmarks.{call.function}")(repeat, **call.arguments)
