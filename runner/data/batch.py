"""What a model and a task are given. The pipeline fills it with numpy arrays, and `tensors()` hands them to torch."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

Array = Any  # numpy.ndarray, then torch.Tensor


@dataclass
class Padded:
    """The sequences of one field, padded to the same width."""

    values: Array  # [B, T] token ids, [B, T, features] frames, or [B, T] samples
    mask: Array  # bool [B, T]: true at an input's real steps, and at the steps of a target that the loss counts
    positions: Array | None = None  # packed rows only, [B, T]: restart with each piece
    segments: Array | None = None  # packed rows only, [B, T]: the item of the batch that a step belongs to, else -1
    side: str = "right"  # where the padding is
    intact: Array | None = None  # audio only, bool [B]: false where silence stands in for a clip that did not decode
    bins: int = 0  # frames only: the frequency bands of one; a step may hold several frames side by side
    extras: dict[str, Array] = field(default_factory=dict)  # more inputs for each step, [B, T, ...], padded with 0

    def __post_init__(self) -> None:
        self._derived: tuple[Array, dict[str, Array]] = None, {}  # not a field, so that `replace` leaves it behind

    @property
    def derived(self) -> dict[str, Array]:
        """What `Model.prepare` has worked out from these very values, such as their n-grams."""
        values, arrays = self._derived
        return arrays if values is self.values else {}

    def with_derived(self, arrays: dict[str, Array]) -> "Padded":
        padded = replace(self)
        padded._derived = self.values, arrays
        return padded

    @property
    def key(self) -> str:
        """The name under which a `transformers` model takes these values, once they are tensors."""
        if not self.values.is_floating_point():
            return "input_ids"
        return "input_features" if self.values.dim() == 3 else "input_values"


@dataclass
class Batch:
    fields: dict[str, Padded]  # by column name
    dense: dict[str, Array]  # "categorical" and "numeric", where the data has such columns
    target: Array | Padded | None
    rows: Array  # [items]: the row that each item came from
    weights: Array  # [items]: 1, or 0 in a batch that only evens out the ranks
    masked: bool  # padding.mask: is the model told about the padding?
    position: Any = None  # in training, the runner.data.epoch.Slot that the batch fills
    items: Array | None = None  # [items]: the number of each item, which orders the items of one row
    known_cells: Array | None = None  # bool, shaped like an array target, if some of its cells are empty
    row_weights: Array | None = None  # float32 [items]: what each item's training loss is multiplied by

    @property
    def target_mask(self) -> Array:
        """A bool array in the shape of the target's values, which is true where the loss counts them."""
        if isinstance(self.target, Padded):
            return self.target.mask
        if self.known_cells is not None:
            return self.known_cells
        return self.target == self.target  # all true, and of the same library and device

    def key_prefix(self, column: str) -> str:
        """Return what the names of a field's tensors start with: nothing if it is the only one, else its column."""
        return re.sub(r"\W+", "_", column).strip("_").lower() + "_" if len(self.fields) > 1 else ""

    def map(self, function: Callable[[Array], Array]) -> "Batch":
        """Return a copy in which `function` has been applied to every array."""

        def apply(value: Any) -> Any:
            if isinstance(value, Padded):
                mapped = replace(value, **{name: apply(getattr(value, name)) for name in _ARRAYS_OF_PADDED})
                return mapped.with_derived(apply(value.derived)) if value.derived else mapped
            if isinstance(value, dict):
                return {name: apply(inner) for name, inner in value.items()}
            return None if value is None else function(value)

        return replace(self, **{name: apply(getattr(self, name)) for name in _ARRAYS_OF_BATCH})

    def tensors(self) -> "Batch":
        import torch

        return self.map(torch.as_tensor)


def tensor_like(like: Array, values: Any) -> Array:
    """Do as `like.new_tensor(values)`, which on a GPU would make the host wait for all the work that is queued."""
    import torch

    if like.is_cpu or torch.compiler.is_compiling():
        return like.new_tensor(values)
    on_host = torch.tensor(values, dtype=like.dtype)
    return (on_host.pin_memory() if like.is_cuda else on_host).to(like.device, non_blocking=like.is_cuda)


_ARRAYS_OF_PADDED = ("values", "mask", "positions", "segments", "intact", "extras")
_ARRAYS_OF_BATCH = ("fields", "dense", "target", "rows", "weights", "items", "known_cells", "row_weights")
