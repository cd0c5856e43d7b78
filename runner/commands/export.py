"""`python -m runner export DIR --out FOLDER`: a trained model as a folder for transformers, peft or onnxruntime."""

from dataclasses import replace
from pathlib import Path

from runner.commands.flags import Flags
from runner.config.compose import with_values
from runner.config.overrides import quote_overrides
from runner.console import printable
from runner.errors import require
from runner.inference.export import export, export_onnx
from runner.inference.load import SavedModel


def main(arguments: list[str]) -> int:
    parser = Flags("export", "Write a model as a folder that works without runner, and check its outputs.")
    parser.add_argument("folder", metavar="DIR", help="a run's folder, or its model/")
    parser.add_argument(
        "keys", nargs="*", metavar="KEY=PATH", help="model.name of an adapter's base, or data.path for onnx, if moved"
    )
    parser.add_argument("--out", metavar="FOLDER", required=True, help="a new folder, or an earlier export")
    parser.add_argument(
        "--format", choices=["transformers", "onnx"], default="transformers", help="onnx needs no torch"
    )
    parser.add_argument("--int8", action="store_true", help="quantise an onnx export, if its validation score holds")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter alone, for peft")
    parser.add_argument("--inexact", action="store_true", help="do without what transformers cannot repeat")
    parser.add_argument("--trust-code", action="store_true", help="allow a model that needs code from outside runner")
    flags = parser.read(arguments)
    saved, out = SavedModel.read(flags.folder), Path(flags.out).expanduser().resolve()
    is_onnx = flags.format == "onnx"
    for flag in ("adapter", "inexact") if is_onnx else ("int8",):
        require(
            not getattr(flags, flag), f"--{flag} cannot apply to --format {flags.format}. Remove it, or change that."
        )
    for key in flags.keys:
        require(
            key.startswith("data.path=") if is_onnx else flags.adapter and key.startswith("model.name="),
            f"Remove {key}: only --adapter takes a model.name, and only --format onnx a data.path.",
        )
    config = with_values(saved.config, quote_overrides(flags.keys, sweep=False))
    if is_onnx:
        moved = {"data": config["data"] | {"origin": None}} if flags.keys else {}
        difference = export_onnx(replace(saved, config=config | moved), out, flags.int8, flags.trust_code)
    else:
        difference = export(replace(saved, config=config), out, flags.adapter, flags.trust_code, flags.inexact)
    print(printable(f"Exported to {flags.out}. Loaded from there, its outputs differ by {difference:.1e} at most."))
    return 0
