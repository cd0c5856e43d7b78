"""The sections of a config that belong to the task. Nothing here imports torch, so checking them is quick."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal

from runner.errors import Between, Count

if TYPE_CHECKING:
    from torch import Tensor

# generate.rows=auto. Validation comes round again and again, and a pretrained model takes far longer for each input.
_AUTO_TEST_ROWS, _AUTO_VAL_ROWS, _AUTO_PRETRAINED_VAL_ROWS = 5000, 1000, 100

OwnMetric = Callable[[list[str], list[list[str]]], float]


@dataclass(frozen=True, kw_only=True)
class ClassLoss:
    """Label smoothing and focal loss. They change what is trained on, and no reported loss."""

    label_smoothing: Annotated[float, Between(0, 0.99)] | Literal["auto"] = 0.0
    focal_gamma: Annotated[float, Between(0)] = 0.0

    @property
    def smoothing(self) -> float:
        """The label smoothing, which under `auto` is none unless the task has put a number in its place."""
        return 0.0 if self.label_smoothing == "auto" else self.label_smoothing

    def of_classes(self, logits: "Tensor", truth: "Tensor") -> "Tensor":
        """Return a loss for each class number in `truth` [...], from `logits` [..., classes].

        Every number must be a class, so a caller with masked places puts 0 there and drops those losses.
        """
        terms = self._focused(-logits.log_softmax(-1))
        is_soft = truth.is_floating_point()  # a probability for each class
        losses = (terms * truth).sum(-1) if is_soft else terms.gather(-1, truth[..., None])[..., 0]
        return (1 - self.smoothing) * losses + self.smoothing * terms.mean(-1)

    def of_flags(self, logits: "Tensor", flags: "Tensor", positive_weights: "Tensor | None" = None) -> "Tensor":
        """Return a loss for each cell of `flags`, where every label is a choice between two classes."""
        zeros = logits.new_zeros(())
        if_set, if_unset = self._focused((-logits).logaddexp(zeros)), self._focused(logits.logaddexp(zeros))
        share = flags * (1 - self.smoothing) + self.smoothing / 2
        return share * if_set * (1 if positive_weights is None else positive_weights) + (1 - share) * if_unset

    @property
    def is_plain(self) -> bool:
        return not self.smoothing and not self.focal_gamma

    def _focused(self, surprise: "Tensor") -> "Tensor":
        """Weigh each -log(p) by (1 - p) ** gamma."""
        if not self.focal_gamma:
            return surprise
        doubt = -(-surprise).expm1()
        return surprise * doubt.clamp(min=1e-12) ** self.focal_gamma  # at 0, a gamma below 1 has no finite gradient


@dataclass(frozen=True, kw_only=True)
class Calibrate:
    temperature: bool = False
    thresholds: bool = False
    precision: Annotated[float, Between(0.01, 0.9999)] | None = None

    @property
    def turned_on(self) -> list[str]:
        return [key for key, value in vars(self).items() if value]


@dataclass(kw_only=True)
class Generation:
    """How held-out inputs are decoded, how many, and what scores them."""

    beams: Count = 1
    max_length: Count = 256
    rows: Annotated[int, Between(0)] | Literal["auto"] | None = "auto"
    metrics: dict[str, OwnMetric] = field(default_factory=dict, init=False)  # set once they are imported

    def most_rows(self, split: str, pretrained: bool) -> int | None:
        """Return how many distinct inputs of a held-out split are decoded at most. None is all of them."""
        if self.rows != "auto":
            return self.rows
        if split == "test":
            return _AUTO_TEST_ROWS
        return _AUTO_PRETRAINED_VAL_ROWS if pretrained else _AUTO_VAL_ROWS


@dataclass(kw_only=True)
class Sampling:
    count: Annotated[int, Between(0, 1_000_000)] = 4
    max_length: Annotated[int, Between(1, 1_000_000)] = 64
    temperature: Annotated[float, Between(0.01)] = 1.0


@dataclass(kw_only=True)
class Baseline:
    linear: Literal["auto"] | bool = "auto"
    frozen: Literal["auto"] | bool = "auto"


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """Each section under its name in the config."""

    loss: ClassLoss = field(default_factory=ClassLoss)
    calibrate: Calibrate = field(default_factory=Calibrate)
    generate: Generation = field(default_factory=Generation)
    samples: Sampling = field(default_factory=Sampling)
    baseline: Baseline = field(default_factory=Baseline)
    given: Collection[str] = ()  # the keys that the user set; a default that cannot apply is passed over
