"""Handing a trained model on, as a folder that needs no code of ours. Each format has a module that writes it."""

from pathlib import Path

from runner.errors import import_extra, require
from runner.inference.export.folder import check_free
from runner.inference.load import SavedModel, load_predictor


def export(saved: SavedModel, out: Path, adapter: bool, trust_code: bool, inexact: bool) -> float:
    """Write the export, and return the largest difference between its outputs and the trained model's."""
    require(
        saved.config["model"].get("_target_") == "runner.models.options.pretrained",
        "This model cannot be exported: transformers has no class for a built-in model or one of your own. "
        "Add --format onnx, or train with model=pretrained. Its model/ also loads with runner.load.",
    )
    check_free(out)

    from runner.inference.export.huggingface import write  # imports torch, which the checks above do without

    with load_predictor(saved, trust_code) as predictor:
        return write(saved, predictor, out, adapter, inexact)


def export_onnx(saved: SavedModel, out: Path, int8: bool, trust_code: bool) -> float:
    """Write a folder for onnxruntime, and return the largest difference between its answers and the model's."""
    check_free(out)
    for package in ("onnx", "onnxruntime"):
        import_extra(package, "onnx")

    from runner.inference.export.onnx import write

    with load_predictor(saved, trust_code, "cpu") as predictor:
        return write(saved, predictor, out, int8, trust_code)
