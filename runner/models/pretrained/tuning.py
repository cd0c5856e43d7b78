"""How a pretrained network is fine-tuned: LoRA, gradient checkpointing, adversarial training and the layers' rates."""

import warnings
from typing import Any, Literal

from torch import nn

from runner.console import notice
from runner.errors import UsageError, import_extra, require
from runner.models.base import Model
from runner.models.lora import Lora
from runner.models.pretrained.adversarial import ADVERSARIAL_FAMILIES
from runner.models.pretrained.base import PretrainedModel, pretrained_parts
from runner.models.pretrained.classifier import Classifier, LabelledModel
from runner.models.pretrained.mean_layer import top_layer_scales
from runner.models.weights import hashes_of_base

_NEW_LAYER_SCALE = 40.0  # times optim.lr; layers that start from nothing have much further to go
_ADVERSARIAL = 0.05  # what model.adversarial=auto means under a head that starts from the class means
_ALL_LINEAR = ["all-linear"]  # as model.lora.targets: the linear layers of the blocks, whatever the architecture


def tune(
    model: Model,
    lora: Lora,
    gradient_checkpointing: bool,
    adversarial: float | Literal["auto"],
    boost_top_layers: bool,
    announce: bool,
) -> Model:
    """Prepare the networks of a model that was just loaded, and return it."""
    new_layers = [] if isinstance(model, PretrainedModel) else ["head", "categories"]
    for part in pretrained_parts(model):
        own_layers = _new_layers(part)
        new_layers += [] if part.has_mean_layer else own_layers  # those start from the data, and not from nothing
        if gradient_checkpointing:
            checkpoint_gradients(part)
        if lora.rank:
            _add_lora(part, lora, list(dict.fromkeys([*own_layers, *_head_layers(part)])), announce)
    model.lr_scales = dict.fromkeys(new_layers, _NEW_LAYER_SCALE)
    from_means = isinstance(model, Classifier) and model.has_mean_layer
    if from_means and boost_top_layers and not lora.rank:  # an adapter's rate is high already
        model.lr_scales = top_layer_scales(model.network)
    if adversarial == "auto":
        adversarial = _ADVERSARIAL if from_means else 0.0
    if adversarial:
        _train_adversarially(model, adversarial, announce)
    return model


def _train_adversarially(model: Model, size: float, announce: bool) -> None:
    if not isinstance(model, Classifier) or model.network.config.problem_type != "single_label_classification":
        raise UsageError(
            "model.adversarial cannot apply: it needs one class a row, one text column or a data.pair as the only "
            "input, and the checkpoint's own kind of head. Remove it."
        )
    require(
        (family := model.network.config.model_type) in ADVERSARIAL_FAMILIES,
        f"model.adversarial cannot apply to a {family} model. Remove it, or use {', '.join(ADVERSARIAL_FAMILIES)}.",
    )
    model.adversarial = size
    if announce:
        notice("Training is adversarial, which takes longer and raises train/loss. model.adversarial=0 turns it off.")


def _new_layers(part: PretrainedModel) -> list[str]:
    """Name the layers that the checkpoint did not supply, each by its path in the network."""
    trainable = {name for name, parameter in part.network.named_parameters() if parameter.requires_grad}
    layers = {name.rpartition(".")[0] for name in part.new_weights & trainable if name.endswith((".weight", ".bias"))}
    return sorted(layers)


def _head_layers(part: PretrainedModel) -> list[str]:
    """List the layers of a classifier's head, which LoRA trains whole even if it came with the checkpoint."""
    if not isinstance(part, LabelledModel):
        return []
    backbone = set(part.backbone.modules())
    return [
        name
        for name, layer in part.network.named_modules()
        if layer not in backbone and list(layer.parameters(recurse=False))
    ]


def checkpoint_gradients(part: PretrainedModel, **options: Any) -> None:
    """Recompute activations in the backward pass. `options` are those of torch's `checkpoint`."""
    require(
        part.network.supports_gradient_checkpointing,
        f"model.gradient_checkpointing cannot apply: {type(part.network).__name__} does not support it.",
    )
    # The other form gives no gradient to a layer whose input has none, as after frozen embeddings.
    enable = getattr(part.network, "activation_checkpointing_enable", part.network.gradient_checkpointing_enable)
    enable({"use_reentrant": False, **options})
    part.checkpoints_gradients = True


def _add_lora(part: PretrainedModel, lora: Lora, trained_whole: list[str], announce: bool) -> None:
    peft = import_extra("peft", "lora")
    rank = lora.rank or 0
    layers, experts = lora.targets, []
    if lora.targets == _ALL_LINEAR:
        layers = _linear_layers(part.network, trained_whole)
    elif not lora.targets:
        layers = [name for name in _linear_layers(part.network, trained_whole) if _is_called(part.network, name)]
        experts = _expert_weights(part.network)
    require(
        not (experts and lora.dropout),
        "model.lora.dropout cannot apply to the experts of this model. Remove it, or leave the experts as they are "
        "with model.lora.targets=[all-linear].",
    )
    settings = peft.LoraConfig(
        r=rank,
        lora_alpha=lora.alpha or 2 * rank,
        lora_dropout=lora.dropout,
        target_modules=layers,
        target_parameters=experts or None,
        modules_to_save=trained_whole or None,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it itself for GPT-2's layers, and says so
            part.network = peft.get_peft_model(part.network, settings)
    except ValueError as error:
        known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in _linear_layers(part.network, [])))
        raise UsageError(
            f"model.lora.targets={lora.targets}: {error} This model's layers are called {known}."
        ) from None
    part.base_hashes = hashes_of_base(part) if part.base_commit else {}
    if announce:
        trained, total = part.network.get_nb_trainable_parameters()
        notice(f"LoRA of rank {rank} trains {trained:,} of {total:,} parameters.")


def _is_called(network: Any, name: str) -> bool:
    """A Mamba mixer hands the weights of its other layers straight to its kernel, which would pass an adapter by."""
    path, _, own = name.rpartition(".")
    parent = network.get_submodule(path)
    is_mamba = hasattr(parent, "A_log") and any(word in type(parent).__name__ for word in ("Mamba", "Mixer"))
    return own.startswith("in_proj") or not is_mamba


def _expert_weights(network: Any) -> list[str]:
    """Name the weights of a mixture of experts, which are no layers but one tensor [experts, ...] for all of them."""
    return [name for name, weight in network.named_parameters() if weight.dim() == 3 and "experts" in name.split(".")]


def _linear_layers(network: Any, trained_whole: list[str]) -> list[str]:
    """Name every linear layer in a stack of blocks, which leaves out embeddings, poolers and output layers."""
    return [
        name
        for name, layer in network.named_modules()
        if (isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D")
        and any(step.isdigit() for step in name.split("."))
        and name not in trained_whole
    ]
