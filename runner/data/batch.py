"""What a model and a task are given. The pipeline fills it with numpy arrays; `tensors()` hands them to torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

Array = Any  # numpy.ndarray, then torch.Tensor


@dataclass
class Sequence:
    values: Array  # [B, T] token ids, [B, T, features] frames, or [B, T] samples
    mask: Array  # bool [B, T]: true at real steps, also when the model is not told
    positions: Array | None = None  # packed rows only, [B, T]: restart with each piece
    segments: Array | None = None  # packed rows only, [B, T]: the item of the batch that a step belongs to, else -1
    side: str = "right"  # where the padding is
    intact: Array | None = None  # audio only, bool [B]: false where silence stands in for a clip that did not decode
    bins: int = 0  # frames only: the frequency bands of one; a step may hold several frames side by side


@dataclass
class Batch:
    fields: dict[str, Sequence]  # by column name
    dense: dict[str, Array]  # "categorical" and "numeric", where the data has such columns
    target: Array | Sequence | None
    rows: Array  # [items]: the row that each item came from
    weights: Array  # [items]: 1, or 0 in a batch that only evens out the ranks
    masked: bool  # padding.mask: is the model told about the padding?
    position: Any = None  # in training, the runner.data.epoch.Slot that the batch fills

    def map(self, function: Callable[[Array], Array]) -> "Batch":
        def apply(value: Any) -> Any:
            if isinstance(value, Sequence):
                names = ("values", "mask", "positions", "segments", "intact")
                return replace(value, **{name: apply(getattr(value, name)) for name in names})
            if isinstance(value, dict):
                return {name: apply(each) for name, each in value.items()}
            return None if value is None else function(value)

        arrays = {name: apply(getattr(self, name)) for name in ("fields", "dense", "target", "rows", "weights")}
        return replace(self, **arrays)

    def tensors(self) -> "Batch":
        import torch

        return self.map(torch.as_tensor)
