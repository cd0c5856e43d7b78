"""Adversarial training: a classifier learns each text from embeddings that were moved towards a wrong answer.

The direction is that of Miyato et al. (2017), taken against the model's own answer. It needs no label, so it is noise
like dropout's, and goes with any objective.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

# Those whose `embeddings` give one tensor [rows, steps, width], once in a pass.
ADVERSARIAL_FAMILIES = (
    *("bert", "roberta", "xlm-roberta", "mpnet", "distilbert"),
    *("albert", "electra", "deberta", "deberta-v2", "modernbert"),
)


def adversarial_logits(forward: Callable[[], Tensor], embeddings: nn.Module, size: float) -> Tensor:
    """Return the logits of `forward`, with the output of `embeddings` moved by `size` times its norm in each row."""
    kept: list[Tensor] = []

    def keep(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        kept.append(output.detach().requires_grad_())
        return kept[0]

    with embeddings.register_forward_hook(keep):
        logits = forward().float()
    if logits.shape[1] == 1:  # the log odds of two classes
        logits = functional.pad(logits, (1, 0))
    # The answer's lead has a gradient even where its cross-entropy has been rounded to 0.
    best, answer = logits.max(1, keepdim=True)
    lead = best[:, 0] - logits.scatter(1, answer, -torch.inf).logsumexp(1)
    (gradient,) = torch.autograd.grad(lead.sum(), kept)
    real = kept[0].detach() * gradient.any(-1, keepdim=True)  # masked padding has no gradient
    norms = real.flatten(1).norm(dim=1, keepdim=True)
    shift = (-size * norms * functional.normalize(gradient.flatten(1))).view_as(gradient)
    with embeddings.register_forward_hook(lambda module, inputs, output: output + shift):
        return forward()
