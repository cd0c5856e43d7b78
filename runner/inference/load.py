"""Loading a model/ folder. It may be a stranger's, so it holds no pickle, and other code runs only if it is trusted."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.build import build_tokenizer, model_maker, task_maker
from runner.config.frozen import freeze
from runner.config.refresh import build_eval_padding
from runner.config.trust import refuse_foreign_code
from runner.console import notice
from runner.data.encoding import Encoding
from runner.errors import UsageError, require
from runner.models.sizes import Sizes
from runner.runs import migrate
from runner.runs.folder import MODEL_FACTS, MODEL_WEIGHTS, RunFolder, read_versioned, read_yaml
from runner.runs.own_code import tell_of_edits

if TYPE_CHECKING:
    from runner.tasks.predictor import Predictor

_PADDING_KEYS = ("max_length", "truncate", "batch_size", "batch_tokens")  # that may differ from the run's


def _find_model(path: Path | str) -> Path:
    folder = RunFolder(path)
    for candidate in (folder.model_dir, folder.path):
        if (candidate / MODEL_WEIGHTS).is_file():
            return candidate
    require(
        not folder.exists(),
        f"The run in {path} has not finished, so it has no model/ yet. Run: python -m runner resume {path}",
    )
    raise UsageError(f"{path} is neither a run's folder nor its model/. Give one of those.")


@dataclass(frozen=True)
class SavedModel:
    """A model/ folder with its config and the facts of model.json. Reading one needs no torch, and runs no code."""

    folder: Path
    config: dict[str, Any]
    facts: dict[str, Any]

    @classmethod
    def read(cls, path: Path | str) -> "SavedModel":
        """Read a model, given its model/ or its run's folder."""
        folder = _find_model(path)
        facts = read_versioned(folder / MODEL_FACTS)  # first, since a newer format may have keys that we lack
        file = folder / "config.yaml"
        config = read_yaml(file)
        for name in ("data", "tokenizer", "padding", "model", "samples"):
            require(isinstance(config.get(name), dict), f"{file} is damaged: it has no {name} section.")
        return cls(folder, freeze(config), facts)

    def with_padding(self, keys: Mapping[str, Any]) -> "SavedModel":
        """Return the model with these `padding.*` keys for the rows that it is given."""
        for key in keys:
            allowed = ", ".join(f"padding.{name}" for name in _PADDING_KEYS)
            require(key in _PADDING_KEYS, f"padding.{key} is fixed by the run. Only these may differ: {allowed}.")
        padding = self.config["padding"]
        patch = {**(padding.get("eval") or {}), **keys}
        return replace(self, config=self.config | {"padding": padding | {"eval": patch}}) if keys else self

    def weights(self) -> dict[str, Any]:
        import safetensors.torch

        return migrate.weights(safetensors.torch.load_file(self.folder / MODEL_WEIGHTS), self.facts, self.config)

    def sizes(self, task: Any) -> Sizes:
        """Return the sizes that the model was built with, for its task as loaded."""
        return Sizes(task.encoding, task.num_outputs, task.per_step, task.causal, **self.facts["sizes"])

    @property
    def test_precision(self) -> str | None:
        """Where model.json does not say, the run does, as long as the model lies in it."""
        in_run = "precision" not in self.facts and self.folder.resolve().name == "model"
        return (RunFolder(self.folder.resolve().parent).results() if in_run else self.facts).get("precision")


def load_predictor(saved: SavedModel, trust_code: bool, device: str | None = None) -> "Predictor":
    """Build the model with its task, tokenizer and padding. torch is imported only once the config has passed."""
    folder, config, facts = saved.folder, saved.config, saved.facts
    if not trust_code:
        refuse_foreign_code(config, ("tokenizer", "padding", "model"))
    import torch

    from runner.models.precision import FLOAT32, can_run, find_device
    from runner.models.pretrained.base import pretrained_parts
    from runner.models.weights import load_weights
    from runner.tasks.predictor import Predictor

    place, precision = find_device(device), saved.test_precision or FLOAT32
    if not can_run(place, precision):
        notice(f"The run was tested in {precision}, which {place} cannot do. Float32 gives slightly other numbers.")
        precision = FLOAT32
    tokenizer = build_tokenizer(config)
    make_task = task_maker(config, with_own_metrics=trust_code)  # first, since this imports an own task's target field
    try:
        encoding = Encoding.load(folder, tokenizer)
        require("sizes" in facts, f"{folder / MODEL_FACTS} is damaged: it has no sizes. Copy the whole folder again.")
        weights = saved.weights()
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UsageError(f"{folder} is incomplete or damaged: {error}. Copy the whole folder again.") from None
    task = make_task(encoding)
    task.calibration = facts.get("calibration") or {}
    with torch.random.fork_rng(devices=[]):  # loading must not move the caller's generator
        model = model_maker(config)(replace(saved.sizes(task), saved=folder))
    tell_of_edits(facts, config)
    try:
        load_weights(model, weights)
    except RuntimeError as error:
        raise UsageError(f"The weights in {folder} do not fit the model. Has its code changed?\n{error}") from None
    model.to(place).eval()
    padding = encoding.fit_padding(build_eval_padding(config))
    if (trained := facts["sizes"]["max_length"]) and (limit := padding.limits.max(initial=0)) > trained:
        for part in (model, *pretrained_parts(model)):
            most = part.most_positions(trained) or limit
            require(limit <= most, f"This model takes at most {most} tokens. Set padding.max_length to that or less.")
    return Predictor(model, task, padding, precision=precision)
