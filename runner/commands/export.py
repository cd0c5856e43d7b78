"""`python -m runner export DIR --out FOLDER`: a trained model as a folder that transformers or peft loads."""

from dataclasses import replace
from pathlib import Path

from runner.commands.flags import Flags
from runner.config.compose import with_values
from runner.config.overrides import quote_overrides
from runner.console import printable
from runner.errors import require
from runner.inference.export import export
from runner.inference.load import SavedModel


def main(arguments: list[str]) -> int:
    parser = Flags("export", "Write a fine-tuned model as a folder that transformers loads, and check its outputs.")
    parser.add_argument("folder", metavar="DIR", help="a run's folder, or its model/")
    parser.add_argument("keys", nargs="*", metavar="model.name=FOLDER", help="where an adapter's base has moved")
    parser.add_argument("--out", metavar="FOLDER", required=True, help="a new folder, or an earlier export")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter alone, for peft")
    parser.add_argument("--inexact", action="store_true", help="do without what transformers cannot repeat")
    parser.add_argument("--trust-code", action="store_true", help="allow a model that needs code from outside runner")
    flags = parser.read(arguments)
    saved, out = SavedModel.read(flags.folder), Path(flags.out).expanduser().resolve()
    for key in flags.keys:
        require(flags.adapter and key.startswith("model.name="), f"Remove {key}: only --adapter takes a model.name.")
    saved = replace(saved, config=with_values(saved.config, quote_overrides(flags.keys, sweep=False)))
    difference = export(saved, out, flags.adapter, flags.trust_code, flags.inexact)
    print(printable(f"Exported to {flags.out}. Loaded from there, its outputs differ by {difference:.1e} at most."))
    return 0
