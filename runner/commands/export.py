"""`python -m runner export DIR --out FOLDER`: a trained model as a folder that transformers or peft loads."""

from pathlib import Path

from runner.commands.flags import Flags
from runner.console import printable
from runner.inference.export import export
from runner.inference.load import SavedModel


def main(arguments: list[str]) -> int:
    parser = Flags("export", "Write a fine-tuned model as a folder that transformers loads, and check its outputs.")
    parser.add_argument("folder", metavar="DIR", help="a run's folder, or its model/")
    parser.add_argument("--out", metavar="FOLDER", required=True, help="a new folder, or an earlier export")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter alone, for peft")
    parser.add_argument("--trust-code", action="store_true", help="allow a model that needs code from outside runner")
    flags = parser.read(arguments)
    saved, out = SavedModel.read(flags.folder), Path(flags.out).expanduser().resolve()
    difference = export(saved, out, flags.adapter, flags.trust_code)
    print(printable(f"Exported to {flags.out}. Loaded from there, its outputs differ by {difference:.1e} at most."))
    return 0
