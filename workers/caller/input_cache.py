"""Arguments that cross once, and then stay with their runner on the workers. Workers must not write to them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...parallel.group import as_bytes
from ...parallel.packet import map_leaves
from ..protocol import KEPT_PREFIX, Arguments

_TENSORS_KEPT = 12


@dataclass(frozen=True)
class Reused:
    """A tensor that later calls are likely to repeat, such as conditioning. It is recognised by its contents."""

    tensor: torch.Tensor


@dataclass(frozen=True)
class Versioned:
    """A value that is made and sent only when `version` differs from the last one in its `slot`."""

    slot: str
    version: str
    make: Callable[[], Any]
    is_needed: Callable[[], bool] = lambda: True  # once this is false, the workers let the value go


class InputCache:
    """The caller's record of what one runner's workers keep."""

    def __init__(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}  # the least recently used first
        self._slots: dict[str, str] = {}
        self._is_needed: dict[str, Callable[[], bool]] = {}  # by slot
        self._numbers = itertools.count()

    def copy(self) -> InputCache:
        other = InputCache()
        other._tensors, other._slots = dict(self._tensors), dict(self._slots)
        other._is_needed, other._numbers = dict(self._is_needed), self._numbers
        return other

    def prepare(self, arguments: dict[str, Any]) -> Arguments:
        """A call's arguments for sending, with names in place of the values that the workers keep."""
        new: dict[str, Any] = {}
        used = set()

        def name_of(leaf: Any) -> Any:
            if isinstance(leaf, Versioned):
                name = f"{KEPT_PREFIX}{leaf.slot}:{leaf.version}"
                if self._slots.get(leaf.slot) != name:
                    new[name], self._slots[leaf.slot] = leaf.make(), name
                self._is_needed[leaf.slot] = leaf.is_needed
                return name
            if isinstance(leaf, Reused):
                tensor = leaf.tensor.detach().cpu().contiguous()
                name = next((name for name, known in reversed(self._tensors.items()) if _same(known, tensor)), "")
                if not name:
                    name = f"{KEPT_PREFIX}{next(self._numbers)}"
                    self._tensors[name] = new[name] = tensor.clone()
                self._tensors[name] = self._tensors.pop(name)
                used.add(name)
                return name
            return leaf

        arguments = map_leaves(arguments, name_of)
        for name in list(self._tensors)[: -max(_TENSORS_KEPT, len(used))]:
            del self._tensors[name]
        for slot in [slot for slot, is_needed in self._is_needed.items() if not is_needed()]:
            del self._slots[slot], self._is_needed[slot]
        return Arguments(arguments, new, [*self._tensors, *self._slots.values()])


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first.numel() == 0:
        return True
    pair = [as_bytes(tensor) for tensor in (first, second)]
    if all(len(data) % 8 == data.storage_offset() % 8 == 0 for data in pair):  # torch compares value by value
        pair = [data.view(torch.int64) for data in pair]
    return torch.equal(*pair)
