"""A pretrained network with its architecture's own head, for the classes or quantities of one text or one pair."""

import inspect
from typing import Any

import torch
from torch import Tensor

from runner.data.batch import Batch
from runner.data.pretrained import transformers
from runner.data.tokenizers.template import closing_types
from runner.errors import require
from runner.models.base import as_told
from runner.models.pretrained.base import text_inputs
from runner.models.pretrained.checkpoint import Checkpoint
from runner.models.pretrained.labels import LabelledModel
from runner.models.sizes import Sizes

_PROBLEMS = {
    "binary": "single_label_classification",
    "multiclass": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


def has_own_head(sizes: Sizes, checkpoint: Checkpoint) -> bool:
    """Tell whether the architecture has a head for this data: one text or pair in, and one output a label."""
    encoding = sizes.encoding
    if encoding.task not in _PROBLEMS or sizes.per_step or not len(encoding.inputs) == len(encoding.sequences) == 1:
        return False
    outputs = (1, 2) if encoding.task == "binary" else (len(encoding.target.labels),)
    heads = transformers().MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    return sizes.num_outputs in outputs and type(checkpoint.config(sizes)) in heads


class Classifier(LabelledModel):
    """For regression the head gives standardised values, as the task wants them, until it is exported."""

    auto_class = "AutoModelForSequenceClassification"

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint, keep_head: bool) -> None:
        super().__init__()
        encoding = sizes.encoding
        refusal = None if keep_head else "model.head=new"
        if getattr(encoding.target, "log", False):
            refusal = refusal or "data.target_scale=log changes the units"
        self.load_labelled(sizes, checkpoint, encoding.target.labels, _PROBLEMS[encoding.task], refusal)
        self.gives_log_odds = encoding.task == "binary" and sizes.num_outputs == 1
        # XLNet classifies from the last position, whatever the mask says.
        self.padding_side = "left" if getattr(self.network.config, "summary_type", None) == "last" else "right"
        self.closing_types = closing_types(encoding.tokenizer)
        takes_cache = "use_cache" in inspect.signature(self.network.forward).parameters
        self.settings = {"use_cache": False} if takes_cache else {}

    def forward(self, batch: Batch) -> Tensor:
        (field,) = batch.fields.values()
        inputs = text_inputs(as_told(field, batch.masked), self.padding_side)
        mask = inputs["attention_mask"]
        # A decoder finds a row's last token by the pad id of its config, which need not be the tokenizer's.
        pad_id = self.network.config.get_text_config().pad_token_id
        inputs["input_ids"] = inputs["input_ids"].masked_fill(mask == 0, pad_id)
        if any(self.closing_types) and "token_type_ids" not in inputs:
            from_end = (mask.flip(1).cumsum(1).flip(1) * mask).clamp(max=len(self.closing_types) + 1)
            inputs["token_type_ids"] = mask.new_tensor([0, *reversed(self.closing_types), 0])[from_end]
        logits: Tensor = self.network(**inputs, **self.settings).logits
        return logits.float().diff(dim=1) if self.gives_log_odds else logits

    @torch.no_grad()
    def fit_head(self, sizes: Sizes) -> str:
        said, layer = super().fit_head(sizes), self.output_layer
        target: Any = sizes.encoding.target
        if sizes.encoding.task == "regression" and self.keeps_head:  # it was trained in the data's own units
            if layer.bias is None:
                self.renew(layer)
                return "Its head is not kept: it has no bias to take up the targets' mean."
            scale = layer.weight.new_tensor(target.scale)
            layer.weight /= scale[:, None]
            layer.bias.copy_((layer.bias - layer.bias.new_tensor(target.mean)) / scale)
        elif (rates := sizes.of_fields["label_rates"]) and layer.bias is not None and not self.keeps_head:
            prior = torch.tensor(rates).clamp(1e-4, 1 - 1e-4)  # start from how common each label is
            layer.bias.copy_(prior.logit() if sizes.encoding.task == "multilabel" else prior.log())
        return said

    @torch.no_grad()
    def prepare_export(self, sizes: Sizes) -> None:
        if sizes.encoding.task != "regression":
            return
        layer = self.output_layer
        target: Any = sizes.encoding.target
        require(
            not target.log,
            "This model cannot be exported: it learned log(1 + y), which transformers would not undo. "
            "Put the logarithms in the target column, and train with data.target_scale=linear.",
        )
        require(
            layer.bias is not None,
            f"This model cannot be exported: it learned standardised targets, and {type(self.network).__name__} has "
            "no bias that could add their mean again. Train an encoder, such as BERT.",
        )
        scale = layer.weight.new_tensor(target.scale)
        layer.weight *= scale[:, None]
        layer.bias.copy_(layer.bias * scale + layer.bias.new_tensor(target.mean))
