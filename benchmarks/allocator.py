"""A counting allocator for the meta device."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class CountingAllocator(TorchDispatchMode):
    """Counts the live bytes of the tensors that are made on one type of device, and fails beyond `capacity`.

    Use it in inference mode, where attention and linear layers are single operations, as they are on a GPU.
    """

    def __init__(self, capacity: float = math.inf, device_type: str = "meta") -> None:
        super().__init__()
        self.capacity, self.alive, self.peak, self._device_type = capacity, 0, 0, device_type
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types:  # a quantised tensor, whose own operations then come here
            return NotImplemented
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        self._seen.update(tensor.untyped_storage() for tensor in inputs)
        result, made = self._run(func, args, kwargs or {}), []
        for tensor in tree_leaves(result):
            is_here = type(tensor) is torch.Tensor and tensor.device.type == self._device_type
            if is_here and tensor.untyped_storage() not in self._seen:
                self._count(tensor.untyped_storage())
                made.append(tensor)
        self.saw(func, inputs, made)
        return result

    def saw(self, func: Any, inputs: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        """After each operation. `made` are those of its results that took new memory."""

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Meta operations are slow Python, and every block repeats the same ones. So their shapes are remembered."""
        if self._device_type != "meta" or func._schema.is_mutable:
            return func(*args, **kwargs)
        key = (func, *map(_describe, tree_leaves(args)), *kwargs, *map(_describe, tree_leaves(kwargs)))
        if key in _results:
            shape, stride, dtype = _results[key]
            return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        result = func(*args, **kwargs)
        if type(result) is torch.Tensor and result.is_meta and result.untyped_storage() not in self._seen:
            _results[key] = (result.shape, result.stride(), result.dtype)
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        self._seen.add(storage)
        self._add(storage.nbytes())
        weakref.finalize(storage, self._add, -storage.nbytes())
        if self.alive > self.capacity:
            raise torch.OutOfMemoryError(f"{self.alive} bytes are alive on a device of {self.capacity}")

    def _add(self, num_bytes: int) -> None:
        self.alive += num_bytes
        self.peak = max(self.peak, self.alive)


_results: dict[tuple[Any, ...], tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}


def _describe(leaf: object) -> object:
    return (leaf.shape, leaf.stride(), leaf.dtype, leaf.device) if isinstance(leaf, torch.Tensor) else repr(leaf)
