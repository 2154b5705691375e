"""A block's weights as one run of bytes, of which each rank keeps a part.

FSDP2 does not serve here: it cannot shard ComfyUI's quantised tensors or blocks of mixed dtypes, and it has no path
through host memory for Windows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from ..group import Group, as_bytes, split_evenly, take
from .pieces import take_apart

_ALIGNMENT = 256  # what GPU kernels expect of a tensor's address


class Shard:
    def __init__(self, group: Group, weights: Sequence[torch.Tensor]) -> None:
        """Every rank passes the same `weights`, so nothing travels yet."""
        self._group = group
        apart = [take_apart(weight) for weight in weights]
        self._rebuilds = [rebuild for _, rebuild in apart]
        pieces = [piece for some, _ in apart for piece in some]
        self._places: list[tuple[int, torch.dtype, torch.Size]] = []
        self.whole_bytes = 0
        for piece in pieces:
            self._places.append((self.whole_bytes, piece.dtype, piece.shape))
            self.whole_bytes += math.ceil(piece.numel() * piece.element_size() / _ALIGNMENT) * _ALIGNMENT
        self._runs = split_evenly(self.whole_bytes, group.size)
        own = self._runs[group.rank]
        self.own = torch.zeros(len(own), dtype=torch.uint8, device=group.device)
        for (offset, _, _), piece in zip(self._places, pieces, strict=True):
            data = as_bytes(piece.contiguous())
            start, stop = max(offset, own.start), min(offset + len(data), own.stop)
            if start < stop:
                self.own[start - own.start : stop - own.start] = data[start - offset : stop - offset]

    def gather(self, buffer: torch.Tensor) -> Callable[[], list[torch.Tensor]]:
        """Start gathering into the uint8 `buffer`. The function returned waits, and gives the weights as its views."""
        recvs = {rank: take(buffer, 0, run) for rank, run in enumerate(self._runs)}
        pending = self._group.exchange(dict.fromkeys(recvs, self.own), recvs, "weights")

        def finish() -> list[torch.Tensor]:
            pending.wait()
            views = (
                buffer[offset : offset + shape.numel() * dtype.itemsize].view(dtype).view(shape)
                for offset, dtype, shape in self._places
            )
            return [rebuild(views) for rebuild in self._rebuilds]

        return finish
