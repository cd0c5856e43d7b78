"""A network whose head has an output for each label. The checkpoint's head is kept where its task and labels fit."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from runner.console import excerpt
from runner.models.pretrained.base import PretrainedModel
from runner.models.pretrained.checkpoint import Checkpoint
from runner.models.sizes import Sizes


class LabelledModel(PretrainedModel):
    """The base of sequence classifiers and taggers. A subclass calls `load_labelled` instead of `load`."""

    def load_labelled(
        self,
        sizes: Sizes,
        checkpoint: Checkpoint,
        labels: Sequence[str],
        problem: str | None = None,
        refusal: str | None = None,
    ) -> None:
        """Load the network with a head for these labels.

        `problem` is the config's `problem_type`, which a tagger lacks. `refusal` is a reason to keep no head.
        """
        config = checkpoint.config(sizes)
        self._labels, self._theirs = list(labels), [config.id2label[number] for number in sorted(config.id2label)]
        self._order, self._matched_by = match_labels(self._labels, self._theirs)
        self._refusal = refusal or self._other_task(config, problem) or self._other_labels()
        self._had_head = self._has_our_class(config)
        if self._refusal:
            self._name_outputs(config)
        config.problem_type = problem
        text_config = config.get_text_config()
        if getattr(text_config, "pad_token_id", None) is None:  # a decoder finds a row's last token by this id
            text_config.pad_token_id = sizes.encoding.tokenizer.pad_id
        self.load(sizes, checkpoint, config)

    @property
    def output_layer(self) -> nn.Linear:
        """The head's last linear layer, which gives the logits."""
        network = self.network.get_base_model() if hasattr(self.network, "peft_config") else self.network
        backbone = set(network.base_model.modules())
        return [layer for layer in network.modules() if isinstance(layer, nn.Linear) and layer not in backbone][-1]

    @property
    def keeps_head(self) -> bool:
        weight = self.output_layer.weight
        return not any(
            parameter is weight and name in self.new_weights for name, parameter in self.network.named_parameters()
        )

    def fit_head(self, sizes: Sizes) -> str:
        layer = self.output_layer
        if self._order is not None and not self._refusal:
            for name, weight in list(layer.named_parameters()):
                setattr(layer, name, nn.Parameter(weight.detach()[self._order]))
            layer.out_features = self.network.num_labels = len(self._labels)
            self._name_outputs(self.network.config)
            if self.keeps_head:
                pairs = (f"{ours} = {self._theirs[at]}" for ours, at in zip(self._labels, self._order, strict=True))
                return f"Its head is kept, with the labels matched by {self._matched_by}: {_listed(pairs)}."
        self.renew(layer)
        return f"Its head is not kept: {self._refusal}." if self._had_head and self._refusal else ""

    def _name_outputs(self, config: Any) -> None:
        config.id2label = dict(enumerate(self._labels))
        config.label2id = {label: number for number, label in enumerate(self._labels)}

    def _has_our_class(self, config: Any) -> bool:
        suffix = self.auto_class.removeprefix("AutoModel")
        return not config.architectures or any(name.endswith(suffix) for name in config.architectures)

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
        if self._order is not None:
            return None
        return f"it has the labels {_listed(self._theirs)}, and the data has {_listed(self._labels)}"


def match_labels(ours: Sequence[str], theirs: Sequence[str]) -> tuple[list[int] | None, str]:
    """Return the place of each of our labels among the checkpoint's, or None, and what they were matched by."""
    for spelling in (str, str.casefold):
        places = {spelling(label): place for place, label in enumerate(theirs)}
        wanted = [spelling(label) for label in ours]
        all_found = len(set(wanted) & places.keys()) == len(ours)
        if all_found and len(places) == len(theirs) and (len(ours) == len(theirs) or _are_names(ours)):
            return [places[label] for label in wanted], "name"
    if len(ours) != len(theirs) or (len(ours) > 1 and _are_names(ours) and _are_names(theirs)):
        return None, ""
    if all(map(_is_number, ours)):  # in the order of the numbers, where 10 comes after 9
        return [sorted(ours, key=float).index(label) for label in ours], "position"
    return list(range(len(ours))), "position"


def _is_number(label: str) -> bool:
    return re.fullmatch(r"[-+]?[0-9]+(\.[0-9]+)?", label) is not None


def _are_names(labels: Sequence[str]) -> bool:
    """Tell whether labels are names. Numbers, false and true, and a config's LABEL_0 only count the classes."""
    numbered = all(_is_number(label.removeprefix("LABEL_")) for label in labels)
    return not numbered and {label.casefold() for label in labels} != {"false", "true"}


def _listed(names: Iterable[str]) -> str:
    return excerpt(", ".join(names), 160)
