"""Some of a block's weights as one run of bytes, of which each rank keeps a part.

FSDP2 does not serve here: it cannot shard ComfyUI's quantised tensors or blocks of mixed dtypes, and it has no path
through host memory for Windows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..group import Group, as_bytes, split_evenly, take
from .inventory import Rebuild, Weight, take_apart

_ALIGNMENT = 256  # what GPU kernels and fast copies expect of an address


class _Place(NamedTuple):
    offset: int
    dtype: torch.dtype
    shape: torch.Size


class Shard:
    """Every rank makes the same shards, and fills its own part from its own files. So only gathering needs peers."""

    def __init__(self, group: Group, weights: Sequence[Weight]) -> None:
        self._group, self.weights = group, list(weights)
        self.own: torch.Tensor | None = None
        self.stale: set[Weight] = set()  # whose patch has changed since they were written
        self.whole_bytes = sum(weight.device_bytes for weight in weights)  # a little more once laid out
        self._places: dict[Weight, list[_Place]] = {}
        self._rebuilds: dict[Weight, Rebuild] = {}
        self._runs: list[range] = []

    @property
    def held_bytes(self) -> int:
        return 0 if self.own is None else self.own.numel()

    def fill(self, load: Callable[[Weight], torch.Tensor]) -> None:
        """Write what is missing or stale. `load` gives a weight ready on the device."""
        for weight in [weight for weight in self.weights if weight in self.stale]:
            if self.own is not None and not self._write(weight, load(weight)):
                self.own = None
        if self.own is None:
            tensors = [load(weight) for weight in self.weights]
            self._lay_out(tensors)
            for weight, tensor in zip(self.weights, tensors, strict=True):
                self._write(weight, tensor)
        self.stale.clear()

    def gather(self, buffer: torch.Tensor) -> Callable[[], None]:
        """Start gathering into the uint8 `buffer`. The function returned waits, and installs the weights as views."""
        assert self.own is not None
        recvs = {rank: take(buffer, 0, run) for rank, run in enumerate(self._runs)}
        pending = self._group.exchange(dict.fromkeys(recvs, self.own), recvs, "weights")

        def finish() -> None:
            pending.wait()
            for weight, places in self._places.items():
                views = (
                    buffer[offset : offset + shape.numel() * dtype.itemsize].view(dtype).view(shape)
                    for offset, dtype, shape in places
                )
                weight.install(self._rebuilds[weight](views))

        return finish

    def _lay_out(self, tensors: Sequence[torch.Tensor]) -> None:
        self.whole_bytes = 0
        for weight, tensor in zip(self.weights, tensors, strict=True):
            self._places[weight] = []
            for piece in take_apart(tensor)[0]:
                self._places[weight].append(_Place(self.whole_bytes, piece.dtype, piece.shape))
                self.whole_bytes += math.ceil(piece.nbytes / _ALIGNMENT) * _ALIGNMENT
        units = split_evenly(self.whole_bytes // _ALIGNMENT, self._group.size)
        self._runs = [range(run.start * _ALIGNMENT, run.stop * _ALIGNMENT) for run in units]
        self.own = torch.zeros(len(self._runs[self._group.rank]), dtype=torch.uint8, device=self._group.device)

    def _write(self, weight: Weight, tensor: torch.Tensor) -> bool:
        """Copy this rank's part of `tensor`. False if a patch has given it a shape that its place does not take."""
        pieces, self._rebuilds[weight] = take_apart(tensor)
        places, own = self._places[weight], self._runs[self._group.rank]
        if [(piece.dtype, piece.shape) for piece in pieces] != [(place.dtype, place.shape) for place in places]:
            return False
        assert self.own is not None
        for piece, place in zip(pieces, places, strict=True):
            data = as_bytes(piece.contiguous())
            start, stop = max(place.offset, own.start), min(place.offset + len(data), own.stop)
            if start < stop:
                self.own[start - own.start : stop - own.start] = data[start - place.offset : stop - place.offset]
        return True
