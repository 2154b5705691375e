"""Taking weights apart into plain tensors, and putting them together again. Quantised weights have several."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

Rebuild = Callable[[Iterator[torch.Tensor]], torch.Tensor]


def take_apart(weight: Any) -> tuple[list[torch.Tensor], Rebuild]:
    """The plain tensors inside `weight`, and a function that makes its like from others. That keeps no data alive."""
    if not hasattr(weight, "__tensor_flatten__"):
        return [weight.detach()], next
    names, context = weight.__tensor_flatten__()
    kind, shape, stride = type(weight), weight.shape, weight.stride()

    def rebuild(pieces: Iterator[torch.Tensor]) -> torch.Tensor:
        return kind.__tensor_unflatten__({name: next(pieces) for name in names}, context, shape, stride)

    return [getattr(weight, name) for name in names], rebuild


def num_bytes(weight: torch.Tensor, dtype: torch.dtype | None = None) -> int:
    """The size of `weight`, or of its cast to `dtype`."""
    if dtype is not None and dtype != weight.dtype:
        return weight.numel() * dtype.itemsize
    return sum(piece.numel() * piece.element_size() for piece in take_apart(weight)[0])
