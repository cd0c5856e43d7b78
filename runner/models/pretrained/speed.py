"""Quicker ways to compute what a `transformers` network computes. None changes its weights or its config."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from runner.models.pretrained.base import pretrained_parts
from runner.models.pretrained.causal import CausalModel
from runner.models.pretrained.classifier import Classifier
from runner.models.pretrained.dropout import QuickDropout
from runner.models.pretrained.tuning import checkpoint_gradients

_GELUS_IN_PYTHON = ("transformers.activations.NewGELUActivation", "transformers.activations.FastGELUActivation")
# Families whose classifier reads only the first step: their stack of layers, and the part of a layer from which on
# no step looks at another.
_AFTER_ATTENTION = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), ("encoder.layer", "attention.output")),
    "distilbert": ("transformer.layer", "sa_layer_norm"),
}


def speed_up(model: nn.Module) -> None:
    """Swap in faster code. Outputs change by rounding only, but dropout draws other masks from the same seed."""
    for part in pretrained_parts(model):
        part.quick_dropout = True
        if part.checkpoints_gradients:  # a layer has to draw the same masks when it is computed again
            checkpoint_gradients(part, context_fn=_with_quick_dropout_again)
        _fuse_gelus(part.network)
        if isinstance(part, Classifier) and part is model:  # a model around it may read the other steps
            _finish_first_step_only(part)
        if isinstance(part, CausalModel):
            has_all_tokens = part.num_outputs <= part.network.config.get_text_config().vocab_size
            part.scores_target |= part.in_chunks and has_all_tokens


def _with_quick_dropout_again() -> tuple[Any, Any]:
    return nullcontext(), QuickDropout()


def _fuse_gelus(network: nn.Module) -> None:
    """Fuse GPT-2's activation, which takes eight passes over a layer's widest tensor and keeps four of them."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if f"{type(child).__module__}.{type(child).__name__}" in _GELUS_IN_PYTHON:
                setattr(parent, name, nn.GELU(approximate="tanh"))


def _finish_first_step_only(model: Classifier) -> None:
    """Spare three quarters of the last layer, whose other steps nothing reads."""
    config = model.network.config
    if config.model_type not in _AFTER_ATTENTION or config.chunk_size_feed_forward:
        return
    stack, part = _AFTER_ATTENTION[config.model_type]
    model.backbone.get_submodule(stack)[-1].get_submodule(part).register_forward_pre_hook(partial(_first_step, model))


def _first_step(model: Classifier, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs if model.needs_every_step else tuple(values[:, :1] for values in inputs)
