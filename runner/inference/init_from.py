"""`init_from=DIR` as a run is built: the earlier run's vocabulary, and a model that starts from its weights."""

import tempfile
from dataclasses import replace
from typing import Any

from runner.config.build import build_tokenizer, model_maker
from runner.config.init_from import EarlierRun
from runner.data.encoding import Encoding
from runner.data.fields.needs import ModelNeeds
from runner.errors import require
from runner.inference.load import SavedModel, load_predictor
from runner.models.options import pretrained
from runner.models.pretrained.checkpoint import CONFIG_FOLDER
from runner.models.sizes import Sizes

_PRETRAINED = f"{pretrained.__module__}.{pretrained.__name__}"


class EarlierModel:
    """The model that a config's init_from names. Making one refuses the settings that do not go with it."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config, self.earlier = config, EarlierRun.read(config["init_from"])
        for key, value in self.earlier.settings("tokenizer").items():
            require(
                config["tokenizer"].get(key, value) == value,
                f"tokenizer.{key} cannot apply: init_from keeps the earlier run's vocabulary. Leave that key out.",
            )
        then, now = self.earlier.config["model"], config["model"]
        self.both_pretrained = then["_target_"] == now["_target_"] == _PRETRAINED
        require(
            not self.both_pretrained or then["name"] == now["name"],
            "model.name cannot apply: init_from gives the weights. Leave one of them out.",
        )

    def needs(self, needs: ModelNeeds) -> ModelNeeds:
        """Point to the saved architecture, since the checkpoint that the earlier run began with may be gone."""
        return replace(needs, saved_config=str(self.earlier.folder / CONFIG_FOLDER)) if self.both_pretrained else needs

    def encoding(self) -> Encoding:
        return Encoding.load(self.earlier.folder, build_tokenizer({"tokenizer": self.earlier.settings("tokenizer")}))

    def make_model(self, sizes: Sizes) -> Any:
        """Build the new run's model, with the earlier weights wherever they fit."""
        from runner.models.transfer import copy_weights

        saved = SavedModel.read(self.earlier.folder)
        if self.both_pretrained:
            return _from_network(saved, self.config, sizes)
        model = model_maker(self.config, to_train=True)(sizes)
        copy_weights(model, saved.weights(), self.encoding(), sizes.encoding, str(saved.folder))
        return model


def _from_network(saved: SavedModel, config: dict[str, Any], sizes: Sizes) -> Any:
    """Go through a `transformers` folder, so that heads are matched, and LoRA is added, as for any checkpoint."""
    from runner.models.pretrained.base import pretrained_parts
    from runner.models.transfer import copy_weights

    predictor = load_predictor(saved, trust_code=False)
    trained: Any = predictor.model.cpu()
    task = predictor.task
    parts = pretrained_parts(trained)
    for part in parts:
        if hasattr(part.network, "merge_and_unload"):
            part.network = part.network.float().merge_and_unload()
    if task.target.scaling() and parts == [trained]:  # a checkpoint's head is in the data's own units
        trained.prepare_export(saved.sizes(task))
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        parts[0].network.save_pretrained(folder)
        settings = config["model"] | {"name": folder, "revision": None}
        model = model_maker(config | {"model": settings}, to_train=True)(replace(sizes, earlier_run=saved.folder))
    for part in pretrained_parts(model):
        part.checkpoint = replace(part.checkpoint, name=config["model"]["name"], revision=config["model"]["revision"])
    if parts != [trained] and pretrained_parts(model) != [model]:  # both have our head, and a network for each column
        copy_weights(model, trained.state_dict(), task.encoding, sizes.encoding, str(saved.folder))
    return model
