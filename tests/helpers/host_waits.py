"""Finds, on a CPU, the operations that would make the host wait for a GPU."""

import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from runner.models import host

# Their result, or its shape, depends on values that are on the device.
_READ_VALUES = {
    "_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "masked_scatter_backward",
    "_unique", "_unique2", "unique_dim", "unique_consecutive", "bincount", "_coalesce", "_pack_padded_sequence",
}  # fmt: skip
_INDEX = {"index", "index_put", "index_put_", "_index_put_impl_"}


class HostWaits(TorchDispatchMode):
    """It follows which tensors a GPU would hold: those that were sent, and whatever is computed from one of them."""

    def __init__(self):
        super().__init__()
        self.found = []
        self._on_device = WeakIdKeyDictionary()

    def hold(self, tensor):
        self._on_device[tensor] = None
        return tensor

    def watched(self, method):
        """Wrap a method such as `cpu`, which on a CPU reaches no operation."""

        def fetch(tensor):
            if tensor in self._on_device:
                self._note(method.__name__)
            return method(tensor)

        return fetch

    def _note(self, name):
        frames = (frame for frame in reversed(traceback.extract_stack()) if frame.filename != __file__)
        caller = next(frame for frame in frames if "/torch/" not in frame.filename)
        self.found.append(f"{name} at {'/'.join(Path(caller.filename).parts[-4:])}:{caller.lineno}")

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        result = operation(*args, **kwargs)
        if not any(torch.is_tensor(value) and value in self._on_device for value in tree_leaves((args, kwargs))):
            return result
        self._on_device.update(dict.fromkeys(filter(torch.is_tensor, tree_leaves(result))))
        by_mask = name in _INDEX and any(index is not None and index.dtype == torch.bool for index in args[1])
        unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
        if name in _READ_VALUES or by_mask or unsized:
            self._note(name)
        return result


@contextmanager
def as_on_a_gpu(weights):
    """Yield the list of waits. Meanwhile `send` makes copies, as it does for a GPU."""
    waits = HostWaits()
    for weight in weights:
        waits.hold(weight)
    with pytest.MonkeyPatch.context() as patch, waits:
        patch.setattr(host, "_copy_to", lambda tensor, device: waits.hold(tensor.clone()))
        for name in ("cpu", "tolist", "numpy"):
            patch.setattr(torch.Tensor, name, waits.watched(getattr(torch.Tensor, name)))
        yield waits.found
