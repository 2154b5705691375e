"""Messages between the caller and its workers: JSON and raw tensor bytes, never a pickle."""

from __future__ import annotations

import json
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from typing_extensions import dataclass_transform

_ALIGNMENT = 64
_SHARE_FROM = 64 * 1024
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_RECORDS: dict[str, type] = {}

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def record(kind: type[T]) -> type[T]:
    """Make `kind` a frozen dataclass that can cross. It goes by its name, so both ends must have imported it."""
    _RECORDS[kind.__name__] = kind
    return dataclass(frozen=True)(kind)


class NotPlainData(TypeError):
    """Something other than tensors and plain data was asked to cross."""


class Packet:
    """A message, ready for any number of channels. The tensors are copied at once.

    On Linux a large payload lives in an anonymous memory file. Local receivers map it rather than read it, and as it
    has no name, nothing is left behind however the processes end.
    """

    def __init__(self, message: Any) -> None:
        tensors: list[tuple[int, torch.Tensor]] = []
        self.size = 0

        def place(tensor: torch.Tensor) -> int:
            tensors.append((self.size, tensor))
            self.size += -(-tensor.numel() * tensor.element_size() // _ALIGNMENT) * _ALIGNMENT
            return tensors[-1][0]

        self.header = json.dumps(_encode(message, place)).encode()
        self.fd: int | None = None
        self.payload: bytearray | mmap.mmap
        if sys.platform == "linux" and self.size >= _SHARE_FROM:
            self.fd = os.memfd_create("splitreel")
            weakref.finalize(self, os.close, self.fd)
            os.ftruncate(self.fd, self.size)
            self.payload = mmap.mmap(self.fd, self.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        else:
            self.payload = bytearray(self.size)
        if self.size:
            memory = torch.frombuffer(self.payload, dtype=torch.uint8)
            for offset, tensor in tensors:
                _view(memory, offset, tensor.dtype, list(tensor.shape)).copy_(tensor.detach())


def unpack(header: bytes | bytearray, memory: torch.Tensor) -> Any:
    """The message of a packet. Its tensors are on the CPU, and are views of the uint8 `memory`.

    Raises ValueError for anything that no `Packet` would hold.
    """

    def decode(node: dict[str, Any]) -> Any:
        ((kind, value),) = node.items()
        if kind != "dtype" and not isinstance(value, list):
            raise TypeError(f"a {kind} is not given as a {type(value).__name__}")
        if kind == "dict":
            return dict(value)
        if kind == "record":
            return _RECORDS[value[0]](*value[1:])
        if kind == "tensor":
            return _view(memory, value[0], _DTYPES[value[1]], value[2])
        if kind in ("slice", "range"):
            return (slice if kind == "slice" else range)(*value)
        return _DTYPES[value] if kind == "dtype" else _SEQUENCES[kind](value)

    try:
        return json.loads(header, object_hook=decode)
    except (TypeError, LookupError, RuntimeError, OverflowError) as error:
        raise ValueError(f"malformed message: {error!r}") from None


def check_plain(value: Any) -> None:
    """Raise NotPlainData unless `value` can cross."""
    _encode(value, lambda _: 0)


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to everything in it but its dicts, lists and tuples."""
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, change) for item in value)
    return change(value)


def to_device(value: Any, device: torch.device) -> Any:
    """`value` with every tensor in it on `device`."""
    return map_leaves(value, lambda leaf: leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf)


def _encode(value: Any, place: Callable[[torch.Tensor], int]) -> Any:
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return {"tensor": [place(value), str(value.dtype), list(value.shape)]}
    if isinstance(value, list):
        return [_encode(item, place) for item in value]
    if isinstance(value, dict):
        return {"dict": [[_encode(key, place), _encode(item, place)] for key, item in value.items()]}
    if _RECORDS.get(type(value).__name__) is type(value):
        return {"record": [type(value).__name__, *(_encode(item, place) for item in vars(value).values())]}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value)}
    if isinstance(value, (slice, range)):
        return {type(value).__name__: [value.start, value.stop, value.step]}
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return {kind: [_encode(item, place) for item in value]}
    if type(value).__module__ == "numpy" and value.ndim == 0:
        return value.item()
    raise NotPlainData(f"{getattr(value, '__qualname__', type(value).__qualname__)} is not a tensor or plain data")


def _view(memory: torch.Tensor, offset: int, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    if not all(type(number) is int and number >= 0 for number in (offset, *shape)):
        raise ValueError("a tensor's place and shape are counts")
    count = math.prod(shape) * dtype.itemsize
    if count == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return memory[offset : offset + count].view(dtype).view(shape)
