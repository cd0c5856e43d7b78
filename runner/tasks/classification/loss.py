"""The `loss` section of a config: label smoothing and focal loss. They change what is trained on, and no reported loss.

Only methods of tensors are used here, so that checking a config does not import torch.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from runner.errors import Between

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class ClassLoss:
    label_smoothing: Annotated[float, Between(0, 0.99)] = 0.0
    focal_gamma: Annotated[float, Between(0)] = 0.0

    def of_classes(self, logits: "Tensor", truth: "Tensor") -> "Tensor":
        """Return a loss for each class number in `truth` [...], from `logits` [..., classes].

        Every number must be a class, so a caller with masked places puts 0 there and drops those losses.
        """
        terms = self._focused(-logits.log_softmax(-1))
        is_soft = truth.is_floating_point()  # a probability for each class
        losses = (terms * truth).sum(-1) if is_soft else terms.gather(-1, truth[..., None])[..., 0]
        return (1 - self.label_smoothing) * losses + self.label_smoothing * terms.mean(-1)

    def of_flags(self, logits: "Tensor", flags: "Tensor", positive_weights: "Tensor | None" = None) -> "Tensor":
        """Return a loss for each cell of `flags`, where every label is a choice between two classes."""
        zeros = logits.new_zeros(())
        if_set, if_unset = self._focused((-logits).logaddexp(zeros)), self._focused(logits.logaddexp(zeros))
        share = flags * (1 - self.label_smoothing) + self.label_smoothing / 2
        return share * if_set * (1 if positive_weights is None else positive_weights) + (1 - share) * if_unset

    @property
    def is_plain(self) -> bool:
        return not self.label_smoothing and not self.focal_gamma

    def _focused(self, surprise: "Tensor") -> "Tensor":
        """Weigh each -log(p) by (1 - p) ** gamma."""
        if not self.focal_gamma:
            return surprise
        doubt = -(-surprise).expm1()
        return surprise * doubt.clamp(min=1e-12) ** self.focal_gamma  # at 0, a gamma below 1 has no finite gradient
