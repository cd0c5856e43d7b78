"""`python -m runner export DIR --out FOLDER`: a trained model as a folder that transformers or peft loads."""

from pathlib import Path

from runner.commands.flags import Flags
from runner.console import printable
from runner.errors import require
from runner.inference.export.folder import check_free
from runner.inference.saved import SavedModel


def main(arguments: list[str]) -> int:
    parser = Flags("export", "Write a fine-tuned model as a folder that transformers loads, and check its outputs.")
    parser.add_argument("folder", metavar="DIR", help="a run's folder, or its model/")
    parser.add_argument("--out", metavar="FOLDER", required=True, help="a new folder, or an earlier export")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter alone, for peft")
    parser.add_argument("--trust-code", action="store_true", help="allow a model that needs code from outside runner")
    flags = parser.read(arguments)
    saved, out = SavedModel.read(flags.folder), Path(flags.out).expanduser().resolve()
    require(
        saved.config["model"].get("_target_") == "runner.models.options.pretrained",
        "This model cannot be exported: transformers has no class for a built-in model or one of your own. "
        "Its model/ loads with runner.load. For an export, train with model=pretrained.",
    )
    require(out != Path.cwd(), "--out is the folder that you run from. Name a new folder in it.")
    check_free(out)

    from runner.inference.export.write import export  # imports torch, which the checks above do without

    difference = export(saved, out, flags.adapter, flags.trust_code)
    print(printable(f"Exported to {flags.out}. Loaded from there, its outputs differ by {difference:.1e} at most."))
    return 0
