"""Pretrained networks with their architecture's own head, for the classes, quantities or tags of one text or pair.

The checkpoint's head is kept where its task and its labels fit.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from runner.console import excerpt
from runner.data.batch import Batch, Padded
from runner.data.pretrained import transformers
from runner.data.tokenizers.template import closing_types
from runner.errors import require
from runner.models.base import as_padded, as_told
from runner.models.pretrained.adversarial import adversarial_logits
from runner.models.pretrained.base import PretrainedModel, text_inputs
from runner.models.pretrained.checkpoint import Checkpoint
from runner.models.pretrained.mean_layer import can_add_mean_layer, set_up_mean_layer
from runner.models.sizes import Sizes


class LabelledModel(PretrainedModel):
    """The base of sequence classifiers and taggers. A subclass calls `load_labelled` instead of `load`."""

    own_classes: ClassVar[tuple[str, ...]]  # how the names of the architectures with this head end

    def load_labelled(
        self, sizes: Sizes, checkpoint: Checkpoint, config: Any, keep_head: bool, problem: str | None = None
    ) -> None:
        """Load the network with a head for the target's labels. `problem` is the config's `problem_type`, if any."""
        labels, refusal = sizes.encoding.target.labels, None if keep_head else "model.head=new"
        self._labels, self._theirs = list(labels), [config.id2label[number] for number in sorted(config.id2label)]
        # An earlier run's labels are its data's own, so even numbers are names there.
        match = _match_names if sizes.earlier_target else match_labels
        self._places, self._matched_by = match(self._labels, self._theirs)
        self._refusal = refusal or self._other_task(config, problem) or self._other_labels()
        self._had_head = self._has_our_class(config)
        if self._refusal:
            self._name_outputs(config)
        config.problem_type = problem
        text_config = config.get_text_config()
        if self.reads_text and getattr(text_config, "pad_token_id", None) is None:  # it shows a decoder a row's end
            text_config.pad_token_id = sizes.encoding.tokenizer.pad_id
        self.load(sizes, checkpoint, config)

    @property
    def output_layer(self) -> nn.Linear:
        """The head's last linear layer, which gives the logits."""
        backbone, layers = set(self.backbone.modules()), self.unwrapped.modules()
        return [layer for layer in layers if isinstance(layer, nn.Linear) and layer not in backbone][-1]

    @property
    def keeps_head(self) -> bool:
        weight = self.output_layer.weight
        return not any(
            parameter is weight and name in self.new_weights for name, parameter in self.network.named_parameters()
        )

    @torch.no_grad()
    def fit_head(self, sizes: Sizes) -> str:
        """Start a new output layer, and copy into it the trained one's rows for the labels that the data has too."""
        layer, target, new_before = self.output_layer, sizes.encoding.target, set(self.new_weights)
        trained = dict(layer.named_parameters()) if self.keeps_head and not self._refusal else {}
        for name, weight in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(weight.new_empty(len(self._labels), *weight.shape[1:])))
        layer.out_features = self.network.num_labels = len(self._labels)
        self._name_outputs(self.network.config)
        self.renew(layer)
        if layer.bias is not None and (prior := target.prior_logits(len(layer.bias))) is not None:
            layer.bias.copy_(prior)
        refusal = self._refusal or (self._copy_outputs(trained, sizes) if trained else None)
        if refusal or not trained:
            return f"Its head is not kept: {refusal}." if self._had_head and refusal else ""
        pairs = _listed(f"{ours} = {self._theirs[at]}" for ours, at in self._places.items())
        if new := [label for label in self._labels if label not in self._places]:
            pairs += f". Only its outputs for these labels are new: {_listed(new)}"
        else:
            self.new_weights = new_before
        return f"Its head is kept, with the labels matched by {self._matched_by}: {pairs}."

    def _copy_outputs(self, trained: dict[str, nn.Parameter], sizes: Sizes) -> str | None:
        """Copy the trained weight and bias into the output layer, or say why they do not fit."""
        layer, target = self.output_layer, sizes.encoding.target
        as_ours = {place: label for label, place in self._places.items()}
        spelled = [as_ours.get(place, label) for place, label in enumerate(self._theirs)]
        earlier = sizes.earlier_target or target.as_published(spelled)
        if (now := target.scaling()) and (then := earlier.scaling()):
            if now.log != then.log:
                return "data.target_scale changes the units"
            means = [(now.mean[self._labels.index(label)], then.mean[place]) for place, label in as_ours.items()]
            if layer.bias is None and any(ours != theirs for ours, theirs in means):
                return "it has no bias to take up the targets' mean"
        copied = [target.copy_outputs(getattr(layer, name), weight, earlier) for name, weight in trained.items()]
        return None if all(copied) else self._about_labels()

    def _name_outputs(self, config: Any) -> None:
        config.id2label = dict(enumerate(self._labels))
        config.label2id = {label: number for number, label in enumerate(self._labels)}

    def _has_our_class(self, config: Any) -> bool:
        return not config.architectures or any(name.endswith(self.own_classes) for name in config.architectures)

    def _other_task(self, config: Any, problem: str | None) -> str | None:
        """Say why the checkpoint was not trained for this kind of task, or return None if it was."""
        if not self._has_our_class(config):
            return f"it was saved as {config.architectures[0]}"
        theirs = config.problem_type or ("regression" if config.num_labels == 1 else "single_label_classification")
        # Many checkpoints with several outputs state no problem type, so their names alone decide.
        if problem in (None, theirs) or (config.problem_type is None and self._matched_by == "name"):
            return None
        return f"it was trained for {theirs}, and this is {problem}"

    def _other_labels(self) -> str | None:
        return None if self._places else self._about_labels()

    def _about_labels(self) -> str:
        return f"it has the labels {_listed(self._theirs)}, and the data has {_listed(self._labels)}"


def match_labels(ours: Sequence[str], theirs: Sequence[str]) -> tuple[dict[str, int], str]:
    """Return the checkpoint's place for each of our labels that it has, and what they were matched by."""
    named = max((_match_names(ours, theirs, spelling)[0] for spelling in (str, str.casefold)), key=len)
    if len(named) == len(ours) == len(theirs) or (named and _are_names(ours)):
        return named, "name"
    if len(ours) != len(theirs) or (len(ours) > 1 and _are_names(ours) and _are_names(theirs)):
        return {}, ""
    in_order = sorted(ours, key=float) if all(map(_is_number, ours)) else list(ours)  # 10 comes after 9
    return {label: in_order.index(label) for label in ours}, "position"


def _match_names(
    ours: Sequence[str], theirs: Sequence[str], spelling: Callable[[str], str] = str
) -> tuple[dict[str, int], str]:
    places = {spelling(label): place for place, label in enumerate(theirs)}
    are_distinct = len(places) == len(theirs) and len(set(map(spelling, ours))) == len(ours)
    return {label: places[spelling(label)] for label in ours if are_distinct and spelling(label) in places}, "name"


def _is_number(label: str) -> bool:
    return re.fullmatch(r"[-+]?[0-9]+(\.[0-9]+)?", label) is not None


def _are_names(labels: Sequence[str]) -> bool:
    """Tell whether labels are names. Numbers, false and true, and a config's LABEL_0 only count the classes."""
    numbered = all(_is_number(label.removeprefix("LABEL_")) for label in labels)
    return not numbered and {label.casefold() for label in labels} != {"false", "true"}


def _listed(names: Iterable[str]) -> str:
    return excerpt(", ".join(names), 160)


def has_own_head(sizes: Sizes, checkpoint: Checkpoint) -> bool:
    """Tell whether the architecture has a head for this data: one text or pair in, and one output a label."""
    encoding = sizes.encoding
    if sizes.per_step or not len(encoding.inputs) == len(encoding.sequences) == 1:
        return False
    heads = transformers().MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    return encoding.target.fits_head(sizes.num_outputs) and type(checkpoint.config(sizes)) in heads


class RowClassifier(LabelledModel):
    """Gives the outputs for a row of one input. For regression they are standardised, until the model is exported."""

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint, keep_head: bool, config: Any) -> None:
        super().__init__()
        target = sizes.encoding.target
        self.load_labelled(sizes, checkpoint, config, keep_head, target.problem_type)
        self.gives_log_odds = sizes.num_outputs == 1 and len(target.labels) == 2

    def run_network(self, field: Padded, masked: bool) -> Tensor:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        (field,) = batch.fields.values()
        logits = self.run_network(field, batch.masked)
        return logits.float().diff(dim=1) if self.gives_log_odds else logits

    @torch.no_grad()
    def prepare_export(self, sizes: Sizes) -> None:
        if (scaling := sizes.encoding.target.scaling()) is None:
            return
        layer = self.output_layer
        require(
            not scaling.log,
            "This model cannot be exported: it learned log(1 + y), which transformers would not undo. "
            "Put the logarithms in the target column, and train with data.target_scale=linear.",
        )
        require(
            layer.bias is not None,
            f"This model cannot be exported: it learned standardised targets, and {type(self.network).__name__} has "
            "no bias that could add their mean again. Train an encoder, such as BERT.",
        )
        scale = layer.weight.new_tensor(scaling.scale)
        layer.weight *= scale[:, None]
        layer.bias.copy_(layer.bias * scale + layer.bias.new_tensor(scaling.mean))


class Classifier(RowClassifier):
    auto_class = "AutoModelForSequenceClassification"
    own_classes = ("ForSequenceClassification",)
    adversarial = 0.0  # how far training moves the embeddings, as a share of their norm; set by `tune`

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint, keep_head: bool) -> None:
        config = checkpoint.config(sizes)
        needs_head = sizes.saved is None and not self._has_our_class(config)
        if needs_head and sizes.of_fields.get("from_means") and can_add_mean_layer(config):
            self.has_mean_layer, self.may_be_new = True, ("pooler", f"layer.{config.num_hidden_layers}")
            config.num_hidden_layers += 1
        super().__init__(sizes, checkpoint, keep_head, config)
        # XLNet classifies from the last position, whatever the mask says.
        self.padding_side = "left" if getattr(self.network.config, "summary_type", None) == "last" else "right"
        self.closing_types = closing_types(sizes.encoding.tokenizer)
        takes_cache = "use_cache" in inspect.signature(self.network.forward).parameters
        self.settings = {"use_cache": False} if takes_cache else {}

    def __call__(self, batch: Batch) -> Any:
        # Each pass is a whole call, since FSDP frees the model's weights at the end of any backward pass.
        forward = partial(super().__call__, batch)
        if self.adversarial and self.training and torch.is_grad_enabled():
            return adversarial_logits(forward, self.backbone.embeddings, self.adversarial)
        return forward()

    def fit_head(self, sizes: Sizes) -> str:
        about_head = super().fit_head(sizes)
        if not self.has_mean_layer:
            return about_head
        set_up_mean_layer(self.network)
        self.new_weights |= {name for name, _ in self.network.named_parameters() if ".pooler." in name}
        return (
            "Since the classes have few rows, a new layer averages the text, and training starts the head from each "
            "class's mean. model.class_means=false turns that off."
        )

    def run_network(self, field: Padded, masked: bool) -> Tensor:
        inputs = text_inputs(as_told(field, masked), self.padding_side)
        mask = inputs["attention_mask"]
        # A decoder finds a row's last token by the pad id of its config, which need not be the tokenizer's.
        pad_id = self.network.config.get_text_config().pad_token_id
        inputs["input_ids"] = inputs["input_ids"].masked_fill(mask == 0, pad_id)
        if any(self.closing_types) and "token_type_ids" not in inputs:
            from_end = (mask.flip(1).cumsum(1).flip(1) * mask).clamp(max=len(self.closing_types) + 1)
            inputs["token_type_ids"] = mask.new_tensor([0, *reversed(self.closing_types), 0])[from_end]
        logits: Tensor = self.network(**inputs, **self.settings).logits
        return logits


class Tagger(LabelledModel):
    auto_class = "AutoModelForTokenClassification"
    own_classes = ("ForTokenClassification",)

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint, keep_head: bool) -> None:
        super().__init__()
        self.load_labelled(sizes, checkpoint, checkpoint.config(sizes), keep_head)

    def forward(self, batch: Batch) -> Tensor:
        (field,) = batch.fields.values()
        field = as_told(field, batch.masked)
        return as_padded(self.network(**text_inputs(field)).logits, field)
