"""A model/ folder as a Predictor. The folder may be a stranger's: it holds no pickle, and names code only by leave."""

import json
from pathlib import Path
from typing import Any

from runner.config.arguments import locate
from runner.config.build import TASKS, build_tokenizer, model_maker, task_maker
from runner.config.refresh import build_eval_padding
from runner.data.encoders.encoding import Encoding
from runner.errors import UsageError, require
from runner.models.sizes import Sizes
from runner.runs.folder import MODEL_SIZES, MODEL_WEIGHTS, RunFolder, read_yaml

# Where each section's own targets live. Our other modules are not for a config to call with arguments of its choice.
_OWN_MODULES = {
    "tokenizer": ("runner.data.encoders.vocabulary", "runner.data.encoders.subwords", "runner.data.audio.alphabet"),
    "padding": ("runner.data.padding",),
    "model": ("runner.models.options",),
    "data": ("runner.data.sources", "runner.data.streams", "runner.data.audio"),
}


def find_model(path: Path | str) -> Path:
    folder = RunFolder(path)
    for candidate in (folder.model_dir, folder.path):
        if (candidate / MODEL_WEIGHTS).is_file():
            return candidate
    require(
        not folder.exists(),
        f"The run in {path} has not finished, so it has no model/ yet. Run: python -m runner resume {path}",
    )
    raise UsageError(f"{path} is neither a run's folder nor its model/. Give one of those.")


def refuse_foreign_code(config: dict[str, Any], sections: tuple[str, ...]) -> None:
    def is_own(name: Any, modules: tuple[str, ...]) -> bool:
        if not isinstance(name, str) or not name.startswith(tuple(f"{module}." for module in modules)):
            return False
        return locate(name, "_target_").__module__.startswith(modules)  # and not merely imported there

    named = [(config[each].get("_target_"), _OWN_MODULES[each]) for each in sections]
    if "_target_" in (evaluation := config["padding"].get("eval") or {}):
        named.append((evaluation["_target_"], _OWN_MODULES["padding"]))
    if "data" in sections and config["data"].get("sample"):
        named.append((config["data"]["sample"], _OWN_MODULES["data"]))
    if (task := config["data"].get("task")) is not None and not (isinstance(task, str) and task in TASKS):
        named.append((task.get("_target_") if isinstance(task, dict) else task, ("runner.tasks",)))
    if foreign := [str(name) for name, modules in named if not is_own(name, modules)]:
        raise UsageError(
            f"This model needs code from outside runner: {', '.join(foreign)}. If you trust it, run from the folder "
            "that holds it, with --trust-code (in Python: trust_code=True)."
        )


def load_predictor(path: Path | str, trust_code: bool) -> Any:
    folder = find_model(path)
    config = read_yaml(folder / "config.yaml")
    if not trust_code:
        refuse_foreign_code(config, ("tokenizer", "padding", "model"))
    import safetensors.torch
    import torch

    from runner.tasks.predictor import Predictor

    try:
        encoding = Encoding.load(folder, build_tokenizer(config))
        stored = json.loads((folder / MODEL_SIZES).read_text())
        weights = safetensors.torch.load_file(folder / MODEL_WEIGHTS)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise UsageError(f"{folder} is incomplete or damaged: {error}. Copy the whole folder again.") from None
    task = task_maker(config)(encoding)
    with torch.random.fork_rng(devices=[]):  # loading must not move the caller's generator
        model = model_maker(config)(
            Sizes(encoding, task.num_outputs, task.per_step, task.causal, saved=folder, **stored)
        )
    own = model.state_dict()
    by_memory = {own[name].data_ptr(): tensor for name, tensor in weights.items() if name in own}
    tied = {name: by_memory[tensor.data_ptr()] for name, tensor in own.items() if tensor.data_ptr() in by_memory}
    try:
        model.load_state_dict(tied | weights)
    except RuntimeError as error:
        raise UsageError(f"The weights in {folder} do not fit the model. Has its code changed?\n{error}") from None
    model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    return Predictor(model, task, encoding.fit_padding(build_eval_padding(config)))
