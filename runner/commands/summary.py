"""The lines that end a run."""

from pathlib import Path
from typing import Any

from runner.console import printable
from runner.launch.open_data import sample_warning
from runner.runs.folder import RunFolder


def show_summary(results: dict[str, Any], path: Path) -> None:
    if not results:  # the first rank, on another node, has them
        return

    def shown(key: str) -> str:
        value = results[key]
        return "undefined" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"

    lines = [f"Finished: {results['name']}"]
    for prefix in ("val/", "test/", "samples/"):
        keys = [key for key in results if key.startswith(prefix) and key.count("/") == 1]
        if keys:
            lines.append(f"  {prefix[:-1]:<8}" + "  ".join(f"{key.removeprefix(prefix)} {shown(key)}" for key in keys))
    for source in (key.split("/")[1] for key in results if key.startswith("source/") and key.endswith("/share")):
        named = {
            "share": f"source/{source}/share",
            "passes": f"source/{source}/passes",
            "test loss": f"test/loss/{source}",
        }
        lines.append(
            f"  {source}: " + "  ".join(f"{name} {shown(key)}" for name, key in named.items() if key in results)
        )
    for split in ("val", "test"):
        if undefined := [key for key in results if key.startswith(f"{split}/auc/") and results[key] is None]:
            lines.append(f"  Of one class in the {split} rows, so left out of the mean: {', '.join(undefined[:8])}")
    if results["progress/steps"]:
        lines.append(
            f"  {results['progress/epoch']:.4g} epochs in {results['time/train_s']:.0f} s, best at "
            f"{results['best/epoch']:.4g}; "
            f"{results['speed/real_tokens_per_s']:,.0f} real tokens/s; padding share {shown('padding/share')}"
        )
    folder = RunFolder(path)
    if results["data/origin"] == "sample":
        lines.append(f"  {sample_warning(folder.config())}")
    print(printable("\n".join([*lines, f"  {folder.path}"])))
