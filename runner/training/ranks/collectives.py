"""How the threads that build windows reach each other across ranks.

They have a gloo group of their own, since the training thread uses the default one at the same time. A thread may be
waiting for the others when the training ends, so each round begins with the sizes of what is to be sent, and a size
of -1 says that a rank is leaving. That round is then the last one on every rank.
"""

import pickle
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from runner.data.distributed import RankFailed
from runner.training.ranks.group import Ranks

_LEAVING = -1
# The others wait while the first rank retries a source, which by default can take 80 minutes under a rate limit.
_TIMEOUT = timedelta(hours=2)
_LEAVING_S = 30


class GlooExchange:
    """Every rank has to make one at the same point, in its training thread."""

    def __init__(self, ranks: Ranks) -> None:
        self.rank, self.count = ranks.rank, ranks.count
        self._group = distributed.new_group(backend="gloo", timeout=_TIMEOUT)
        self._in_round = threading.Lock()
        self._ended = False

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value. A rank with nothing to send gives None."""
        payload = b"" if value is None else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        with self._in_round:
            if self._ended:
                raise RankFailed("The ranks have stopped sharing the stream.")
            self._ended = True  # it stays so if the round breaks off
            sizes = self._gather_sizes(len(payload))
            if _LEAVING in sizes:
                raise RankFailed(f"Rank {sizes.index(_LEAVING)} has stopped sharing the stream.")
            received = self._gather_bytes(payload, sizes)
            self._ended = False
        return [
            value if rank == self.rank else pickle.loads(received[rank].numpy().data[:size]) if size else None
            for rank, size in enumerate(sizes)
        ]

    def leave(self) -> None:
        """Release the threads that wait in `gather`. Call this only where all ranks end together.

        It does not wait for a read or a transform that is under way. The time limit is for a rank that never comes.
        """
        thread = threading.Thread(target=self._announce_leaving, daemon=True)
        thread.start()
        thread.join(_LEAVING_S)

    def _announce_leaving(self) -> None:
        with self._in_round, suppress(RuntimeError):  # a rank that has gone needs no telling
            if not self._ended:
                self._ended = True
                self._gather_sizes(_LEAVING)

    def _gather_sizes(self, own: int) -> list[int]:
        sizes = torch.empty(self.count, dtype=torch.int64, device="cpu")
        distributed.all_gather(list(sizes.split(1)), sizes.new_tensor([own]), group=self._group)
        return sizes.tolist()

    def _gather_bytes(self, payload: bytes, sizes: list[int]) -> dict[int, torch.Tensor]:
        """Return the bytes of each rank that sends any, padded to one length."""
        senders = [rank for rank, size in enumerate(sizes) if size]
        if not senders:
            return {}
        own = torch.zeros(max(sizes), dtype=torch.uint8, device="cpu")
        own.numpy().data[: len(payload)] = payload
        if len(senders) == 1:  # gathering a whole window would take its size once for every rank
            distributed.broadcast(own, group=self._group, group_src=senders[0])
            return {senders[0]: own}
        parts = [torch.empty_like(own) for _ in sizes]
        distributed.all_gather(parts, own, group=self._group)
        return dict(enumerate(parts))
