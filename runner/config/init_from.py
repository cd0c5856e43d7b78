"""`init_from=DIR` as a config is composed: the earlier run's model and tokenizer settings become the defaults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from runner.config.overrides import escaped
from runner.config.trust import is_built_in
from runner.errors import UsageError, require
from runner.runs.folder import MODEL_FACTS, MODEL_WEIGHTS, read_versioned, read_yaml

SECTIONS = ("model", "tokenizer")
# These say how the earlier run was trained, and not what its model is.
_OF_THAT_TRAINING = (
    *("freeze", "freeze_front", "lora", "gradient_checkpointing", "dtype", "vectors", "freeze_vectors"),
    *("fit_fraction", "layerdrop", "adversarial"),
)


def _is_saved_model(name: Any) -> bool:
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
        if section == "model" and settings.get("bidirectional", False) is None and self._reads_one_way():
            settings["bidirectional"] = False  # its task chose that, and another task would choose otherwise
        if section == "tokenizer" and settings["_target_"].endswith(".Pretrained"):
            settings |= {"name": str(self.folder / "tokenizer"), "revision": None}
        return settings

    def _reads_one_way(self) -> bool:
        try:
            with safetensors.safe_open(self.folder / MODEL_WEIGHTS, "numpy") as weights:
                return not any(".backwards." in name for name in weights.keys())  # noqa: SIM118
        except (OSError, safetensors.SafetensorError) as error:
            raise UsageError(f"{self.folder} is incomplete or damaged: {error}. Copy the whole folder again.") from None


def inherit_settings(
    config: DictConfig, earlier: EarlierRun, values: list[Override], known_options: dict[str, list[str]]
) -> None:
    """Take over the earlier run's settings in each section for which the user has picked no other option."""
    config.init_from = escaped(str(earlier.folder))
    typed = {override.key_or_group: override for override in values}
    for section in SECTIONS:
        settings = earlier.settings(section)
        target, picked = settings["_target_"], config.hydra.runtime.choices.get(section)
        if f"{section}._target_" in typed and typed[f"{section}._target_"].value() != target:
            continue
        if picked != earlier.option(section) and earlier.option(section) in known_options.get(section, []):
            continue
        # The folder may be a stranger's, so it does not get to name code.
        require(
            is_built_in(target, section) or f"{section}._target_" in typed or config[section].get("_target_") == target,
            f"init_from: that run's {section} is {target}. If you trust that code, add {section}._target_={target}",
        )
        # It may not name code among the arguments either, so those stay as this run's own config has them.
        settings = {key: value for key, value in settings.items() if "_target_" not in str(value)}
        same_target = config[section].get("_target_") == target
        config[section] = OmegaConf.merge(config[section], escaped(settings)) if same_target else escaped(settings)


def take_earlier_run(config: DictConfig, values: list[Override]) -> tuple[EarlierRun | None, list[Override]]:
    """Return the run that init_from or model.name names, if any, and the other overrides."""
    if "init_from" not in config:
        return None, values
    run, others = config.init_from, []
    for override in values:
        key, value = override.key_or_group, None if override.is_delete() else override.value()
        if key == "init_from" or (key == "model.name" and _is_saved_model(value)):
            run = value
        else:
            others.append(override)
    if run is None and _is_saved_model(name := OmegaConf.select(config, "model.name")):
        run = name
    return (None, values) if run is None else (EarlierRun.read(str(run)), others)
