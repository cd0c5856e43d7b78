"""How a training step learns of its batch without asking the device, which would wait for all the queued work.

A tensor that is sent to a device remembers the one on the host that it came from.
"""

import torch
from torch import Tensor


@torch.compiler.disable
def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Start to copy a tensor from the host to a device."""
    sent = _copy_to(tensor, device)
    if sent is not tensor and not sent.is_inference():  # those do not count their changes
        vars(sent)["sent_from"] = tensor, sent._version
    return sent


def _copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@torch.compiler.disable
def on_host(tensor: Tensor) -> Tensor:
    """Return the tensor's values on the host. That waits for the device only if it has made or changed them."""
    source, version = vars(tensor).get("sent_from", (None, None))
    return source if source is not None and version == tensor._version else tensor.cpu()


class Counted:
    """The steps at which a mask [B, T] is true. Indexing by the mask itself would have to ask how many they are."""

    @torch.compiler.disable
    def __init__(self, mask: Tensor) -> None:
        self._shape = mask.shape
        self._places = send(on_host(mask).flatten().nonzero()[:, 0], mask.device)

    def of(self, values: Tensor) -> Tensor:
        """Select from [B, T, ...], which gives [steps, ...]."""
        return values.flatten(0, 1).index_select(0, self._places)

    def spread(self, values: Tensor) -> Tensor:
        """Put a number for each of the steps back into [B, T], with 0 at all others."""
        return values.new_zeros(self._shape.numel()).index_copy(0, self._places, values).view(self._shape)
