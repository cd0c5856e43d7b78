"""`init_from=DIR` as a run is built: the earlier run's vocabulary, and a model that starts from its weights."""

import tempfile
from dataclasses import replace
from typing import Any

from runner.config.build import build_tokenizer, model_maker
from runner.config.init_from import EarlierRun
from runner.data.encoding import Encoding
from runner.errors import require
from runner.inference.load import SavedModel, load_predictor
from runner.models.options import pretrained
from runner.models.pretrained.checkpoint import CONFIG_FOLDER
from runner.models.sizes import Sizes
from runner.training.experiment import Experiment

_PRETRAINED = f"{pretrained.__module__}.{pretrained.__name__}"


def with_earlier_run(experiment: Experiment, config: dict[str, Any]) -> Experiment:
    if not config.get("init_from"):
        return experiment
    earlier = EarlierRun.read(config["init_from"])
    for key, value in earlier.settings("tokenizer").items():
        require(
            config["tokenizer"].get(key, value) == value,
            f"tokenizer.{key} cannot apply: init_from keeps the earlier run's vocabulary. Leave that key out.",
        )
    both_pretrained = earlier.config["model"]["_target_"] == config["model"]["_target_"] == _PRETRAINED
    require(
        not both_pretrained or earlier.config["model"]["name"] == config["model"]["name"],
        "model.name cannot apply: init_from gives the weights. Leave one of them out.",
    )

    def make_model(sizes: Sizes) -> Any:
        if both_pretrained:
            return _from_network(earlier, config, sizes)
        from runner.models.transfer import copy_weights

        model, weights = experiment.make_model(sizes), SavedModel.read(earlier.folder).weights()
        copy_weights(model, weights, _encoding(earlier), sizes.encoding, str(earlier.folder))
        return model

    needs = experiment.model_needs
    if both_pretrained:  # the checkpoint that the earlier run began with may be gone
        needs = replace(needs, saved_config=str(earlier.folder / CONFIG_FOLDER))
    return replace(experiment, make_model=make_model, model_needs=needs, earlier_encoding=lambda: _encoding(earlier))


def _encoding(earlier: EarlierRun) -> Encoding:
    return Encoding.load(earlier.folder, build_tokenizer({"tokenizer": earlier.settings("tokenizer")}))


def _from_network(earlier: EarlierRun, config: dict[str, Any], sizes: Sizes) -> Any:
    """Go through a `transformers` folder, so that heads are matched, and LoRA is added, as for any checkpoint."""
    from runner.models.pretrained.base import pretrained_parts
    from runner.models.transfer import copy_weights

    saved = SavedModel.read(earlier.folder)
    predictor = load_predictor(saved, trust_code=False)
    trained, task = predictor.model.cpu(), predictor.task
    parts = pretrained_parts(trained)
    for part in parts:
        if hasattr(part.network, "merge_and_unload"):
            part.network = part.network.float().merge_and_unload()
    if task.encoding.task == "regression" and parts == [trained]:  # a checkpoint's head is in the data's own units
        trained.prepare_export(saved.sizes(task))
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        parts[0].network.save_pretrained(folder)
        settings = config["model"] | {"name": folder, "revision": None}
        model = model_maker(config | {"model": settings}, to_train=True)(replace(sizes, earlier_run=earlier.folder))
    for part in pretrained_parts(model):
        part.checkpoint = replace(part.checkpoint, name=config["model"]["name"], revision=config["model"]["revision"])
    if parts != [trained] and pretrained_parts(model) != [model]:  # both have our head, and a network for each column
        copy_weights(model, trained.state_dict(), task.encoding, sizes.encoding, str(earlier.folder))
    return model
