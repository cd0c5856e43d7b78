"""python -m benchmarks --data DIR: measure, save after each row, and print the table."""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import clock
from benchmarks.report import markdown
from benchmarks.rows import ROWS
from benchmarks.sitting import Sitting
from runner.data.background import cores
from runner.runs.atomic import write_text

_FOLDERS = ("toxic", "smiles", "c4", "wikitext2", "listings", "gsm8k", "banking77", "snips", "key_points")


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="See docs/performance.md.")
    parser.add_argument("--data", type=Path, required=True, help=f"a folder that holds {', '.join(_FOLDERS)}")
    parser.add_argument("--only", nargs="+", choices=list(ROWS), default=list(ROWS), metavar="ROW", help=" ".join(ROWS))
    parser.add_argument("--repeats", type=int, help="3, or with --quick 1")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that every row runs")
    parser.add_argument("--short", action="store_true", help="fewer steps and rows of the slowest pretrained rows")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="of the training rows; a GPU if there is one")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu: for tuning on a busy machine")
    parser.add_argument("--out", type=Path, help="a JSON file, with Markdown beside it; rows not run again are kept")
    flags = parser.parse_args()
    if missing := [name for name in _FOLDERS if not (flags.data / name).is_dir()]:
        parser.error(f"{flags.data} has no folder {missing[0]}. docs/performance.md lists the files.")
    if flags.repeats is not None and flags.repeats < 1:
        parser.error("--repeats must be 1 or more.")
    return flags


def _hardware(device: str | None) -> tuple[str, bool]:
    """Return the GPU's name, if one is used, and whether the device has bf16.

    It is asked in another process, so that this one holds neither torch nor a GPU's memory.
    """
    code = (
        f"import json, torch; gpu = {device != 'cpu'} and torch.cuda.is_available(); print(json.dumps("
        "[torch.cuda.get_device_name(), torch.cuda.is_bf16_supported(False)] if gpu else "
        "['', torch.cpu.get_capabilities().get('avx512_bf16', False)]))"
    )
    gpu, bf16 = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    return gpu, bf16


def _conditions(sitting: Sitting, gpu: str) -> str:
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    processor = next(iter(re.findall(r"model name\s*: (.*)", described)), platform.machine())
    libraries = ("torch", "pytorch-lightning", "transformers", "datasets", "trl")
    facts = [
        *["**Quick sizes: these figures mean nothing**"] * sitting.quick,
        *["**CPU time, not wall time**"] * clock.counts_cpu(),
        f"{processor}, threads: {sitting.threads}, {gpu or 'no GPU'}, {'with' if sitting.bf16 else 'no'} bf16",
        f"repeats: {sitting.repeats}",
        ", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries),
    ]
    return "; ".join(facts)


def main() -> int:
    flags = read_flags()
    out = flags.out or Path("outputs/benchmarks") / ("quick.json" if flags.quick else "results.json")
    out.parent.mkdir(parents=True, exist_ok=True)
    saved, failed = json.loads(out.read_text()) if out.exists() else {}, []
    gpu, bf16 = _hardware(flags.device)
    with tempfile.TemporaryDirectory(prefix="benchmarks-") as scratch:
        device, repeats = flags.device or ("cuda" if gpu else "cpu"), flags.repeats or (1 if flags.quick else 3)
        sitting = Sitting(flags.data.resolve(), Path(scratch), repeats, cores(), device, flags.quick, flags.short, bf16)
        os.environ |= {
            clock.VARIABLE: flags.clock,
            "RAYON_NUM_THREADS": str(sitting.threads),
            "RUNNER_CACHE": f"{scratch}/cache",
            "HF_DATASETS_CACHE": f"{scratch}/datasets",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_DIR": scratch,
        }
        for name in flags.only:
            print(f"{name}:", file=sys.stderr, flush=True)
            started = time.monotonic()
            sitting.log.write_text("")
            try:
                saved[name] = {**dataclasses.asdict(ROWS[name](sitting)), "conditions": _conditions(sitting, gpu)}
            except Exception:
                print(sitting.log.read_text(errors="replace")[-3000:], traceback.format_exc(), file=sys.stderr)
                failed.append(name)
                saved.pop(name, None)
            saved = {each: saved[each] for each in ROWS if each in saved}
            write_text(out, json.dumps(saved, indent=1))
            write_text(out.with_suffix(".md"), markdown(saved))
            print(f"  took {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
    print(markdown(saved))
    print(f"Saved in {out.with_suffix('.md')}." + f" Failed: {' '.join(failed)}" * bool(failed), file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
