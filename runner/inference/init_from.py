"""`init_from=DIR` as a run is built: the earlier run's vocabulary, and a model that starts from its weights."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from typing import Any

from runner.config.build import build_tokenizer, model_maker
from runner.config.init_from import EarlierRun
from runner.config.trust import is_built_in
from runner.console import muted, notice
from runner.data.encoding import Encoding
from runner.data.fields.needs import ModelNeeds
from runner.errors import UsageError, require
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
        saved, how = SavedModel.read(self.earlier.folder), self.config.get("init_weights", "earlier")
        if how == "random":
            notice(f"The model has the architecture and the vocabulary of {saved.folder}, and none of its weights.")
        elif how == "earlier":
            _refuse_reordered_inputs(self.encoding(), sizes.encoding)
        if self.both_pretrained:
            return _from_network(saved, self.config, sizes)
        if how == "random":
            return model_maker(self.config, to_train=True)(sizes)
        weights = saved.weights()
        model, copied = self._filled(self.config["model"], weights, sizes)
        require(
            copied.parameters,
            f"init_from: no weight of {saved.folder} fits this model. Leave out the model keys that differ from it.",
        )
        if how == "earlier":
            self._refuse_to_discard_most(copied.parameters, weights, sizes)
        notice(f"Loaded {copied.parameters:,} parameters from {saved.folder}. {copied.about_new}")
        return model

    def _filled(self, settings: dict[str, Any], weights: dict[str, Any], sizes: Sizes) -> tuple[Any, Any]:
        from runner.models.transfer import copy_weights

        model = model_maker(self.config | {"model": settings}, to_train=True)(sizes)
        if self.config.get("init_weights", "earlier") == "earlier":
            model.take_table_sizes(weights)
        return model, copy_weights(model, weights, self.encoding(), sizes.encoding)

    def _refuse_to_discard_most(self, kept: int, weights: dict[str, Any], sizes: Sizes) -> None:
        """Compare with the earlier settings, and not with all weights, since another task has no use for some."""
        import torch

        then, now = self.earlier.settings("model"), self.config["model"]
        changed = [f"model.{key}={now[key]}" for key in then if now.get(key, then[key]) != then[key]]
        if (
            not changed
            or not is_built_in(then["_target_"], "model")
            or any("_target_" in str(value) for value in then.values())
        ):
            return
        possible = kept
        with suppress(UsageError), torch.random.fork_rng(devices=[]):  # the earlier model may not suit this task
            possible = self._filled(then, weights, sizes)[1].parameters
        require(
            2 * kept >= possible,
            f"init_from: with {' '.join(changed)}, only {kept / possible:.0%} of the earlier weights fit. Leave out "
            "what differs from that run, or set init_weights=fitting to start from those that do.",
        )


def _refuse_reordered_inputs(then: Encoding, now: Encoding) -> None:
    """A model knows its input columns by their places."""
    for role, before in vars(then.columns).items():
        after = getattr(now.columns, role)
        moved = role != "target" and any(name in after and after.index(name) != at for at, name in enumerate(before))
        require(
            not moved or len(before) != len(after),
            f"init_from: the earlier model reads {', '.join(before)} in that order. List them so under data.{role}.",
        )


def _from_network(saved: SavedModel, config: dict[str, Any], sizes: Sizes) -> Any:
    """Go through a `transformers` folder, so that heads are matched, and LoRA is added, as for any checkpoint."""
    from runner.models.pretrained.base import pretrained_parts
    from runner.models.transfer import copy_weights

    predictor = load_predictor(saved, trust_code=False)
    trained: Any = predictor.model.cpu()
    then, part = predictor.task.encoding, pretrained_parts(trained)[0]
    part.merge_adapter()
    settings, is_random = config["model"] | {"revision": None}, config.get("init_weights", "earlier") == "random"
    if is_random:
        part.network = type(part.network)(part.network.config)
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        part.network.save_pretrained(folder)
        make = model_maker(config | {"model": settings | {"name": folder}}, to_train=True)
        with muted(is_random):  # or it would report those weights as loaded
            model = make(replace(sizes, earlier_run=saved.folder, earlier_target=then.target))
    for own in pretrained_parts(model):
        own.checkpoint = replace(own.checkpoint, name=config["model"]["name"], revision=config["model"]["revision"])
    if not is_random and part is not trained and pretrained_parts(model) != [model]:  # both have runner's own head
        copied = copy_weights(model, trained.state_dict(), then, sizes.encoding)
        notice(f"Loaded {copied.parameters:,} parameters of its pooling head. {copied.about_new}")
    return model
