"""`init_from=DIR` as a config is composed: the earlier run's model and tokenizer settings become the defaults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import UsageError
from runner.runs.folder import MODEL_FACTS, read_versioned, read_yaml

SECTIONS = ("model", "tokenizer")
# These say how the earlier run was trained, and not what its model is.
_OF_THAT_TRAINING = (
    *("freeze", "freeze_front", "lora", "gradient_checkpointing", "dtype", "vectors", "freeze_vectors"),
    "fit_fraction",
)


def is_saved_model(name: Any) -> bool:
    return isinstance(name, str) and any(
        (Path(name, part) / MODEL_FACTS).expanduser().is_file() for part in ("", "model")
    )


def model_folder(run: str) -> Path:
    """Return the model/ of a run, which may be named by either folder."""
    folder = Path(run).expanduser().absolute()
    for candidate in (folder / "model", folder):
        if (candidate / MODEL_FACTS).is_file():
            return candidate
    raise UsageError(f"init_from={run} is not the folder of a finished run, or its model/. Give one of those.")


@dataclass(frozen=True)
class EarlierRun:
    folder: Path
    config: dict[str, Any]

    @classmethod
    def read(cls, run: str) -> "EarlierRun":
        folder = model_folder(run)
        read_versioned(folder / MODEL_FACTS)  # refuses a newer format
        return cls(folder, read_yaml(folder / "config.yaml"))

    def option(self, section: str) -> str | None:
        return self.config.get("choice", {}).get(section)

    def settings(self, section: str) -> dict[str, Any]:
        settings = {key: value for key, value in self.config[section].items() if key not in _OF_THAT_TRAINING}
        if section == "model" and settings.get("head") == "new":  # that head has been trained since
            settings["head"] = "auto"
        if section == "tokenizer" and settings["_target_"].endswith(".Pretrained"):
            settings |= {"name": str(self.folder / "tokenizer"), "revision": None}
        return settings
