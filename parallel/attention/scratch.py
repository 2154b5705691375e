"""Message buffers that the blocks of one call share."""

from __future__ import annotations

from collections.abc import Hashable

import torch


class Scratch:
    """Hands out the same memory for the same role.

    On a GPU torch's caching allocator already does so, and lends the memory to the feed-forward layers in between.
    """

    def __init__(self) -> None:
        self._buffers: dict[Hashable, torch.Tensor] = {}

    def get(self, role: Hashable, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        if not like.is_cpu:
            return like.new_empty(shape)
        buffer = self._buffers.get(role)
        if buffer is None or buffer.shape != shape or buffer.dtype != like.dtype:
            buffer = self._buffers[role] = like.new_empty(shape)
        return buffer
