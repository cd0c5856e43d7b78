"""Which settings make two launches the same run."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from runner.errors import UsageError
from runner.runs.folder import RunFolder, flatten

# Data is told by its digest, so it may move.
_NO_EFFECT_ON_RESULTS = (
    "format", "name", "cache_dir", "checkpoint", "logger", "choice.logger", "choice.cluster", "refresh.workers",
    "baseline", "data.origin", "data.fallback", "data.how_to_get", "data.sample_name",
    "trainer.enable_progress_bar", "trainer.log_every_n_steps", "trainer.profiler", "model.ignore_own_training",
)  # fmt: skip
REPEAT_KEYS = ("seed", "data.fold", "data.split_seed")
HARDWARE = ("devices", "num_nodes", "accelerator", "precision", "strategy")  # the keys of `trainer` that may change


def affects_results(key: str) -> bool:
    is_path = key.startswith("data.") and key.endswith((".path", ".val_path", ".test_path"))
    return not is_path and not any(key == name or key.startswith(f"{name}.") for name in _NO_EFFECT_ON_RESULTS)


def ranks_of(config: Mapping[str, Any]) -> int:
    return int(config["trainer"].get("devices", 1) * config["trainer"].get("num_nodes", 1))


def changed_keys(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    before, after = flatten(saved), flatten(now)
    changed = (key for key in before | after if affects_results(key) and before.get(key) != after.get(key))
    return [key for key in changed if key not in moved_keys(before, after)]


def moved_keys(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Name the keys whose model folder is gone, and which name another now. A checkpoint's hashes show if it fits."""
    before, after = flatten(saved), flatten(now)
    places = {key: str(before.get(key)) for key in ("model.name", "tokenizer.name", "init_from")}
    gone = [key for key, place in places.items() if os.path.isabs(place) and not os.path.exists(place)]
    return [key for key in gone if os.path.isdir(str(after.get(key)))]


def refuse_changes(
    saved: Mapping[str, Any], now: Mapping[str, Any], folder: RunFolder, but: Collection[str] = ()
) -> None:
    """Refuse other settings than a run's own. The keys in `but` may differ, and so may all that lie under them."""
    before, after = flatten(saved), flatten(now)
    changed = [key for key in changed_keys(saved, now) if ".".join(key.split(".")[:2]) not in but]
    if changed:
        lines = "".join(f"\n  {key}: {before.get(key)} then, {after.get(key)} now" for key in changed[:20])
        raise UsageError(
            f"{folder.path} holds a run with other settings:{lines}\n"
            "A run can go on only as it began. Use the same settings, or another hydra.run.dir or hydra.sweep.dir: "
            "compare reads several folders as one."
        )
