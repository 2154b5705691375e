"""A tensor of the caller's that the workers on its host write into, so that frames need no further copy."""

from __future__ import annotations

import math
import mmap
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypedDict

import torch


class Address(TypedDict):
    name: str
    inode: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    run: range  # of the batch


@dataclass(frozen=True)
class Frames:
    tensor: torch.Tensor
    address: Address | None = None  # None if only this process can write to it

    def holds(self, view: torch.Tensor) -> bool:
        return view.untyped_storage().data_ptr() == self.tensor.untyped_storage().data_ptr()

    def cut(self, start: int, count: int) -> Frames:
        """A run of the batch."""
        address = self.address and self.address | {"run": self.address["run"][start : start + count]}
        return replace(self, tensor=self.tensor[start : start + count], address=address)


@contextmanager
def shared_frames(shape: Sequence[int], dtype: torch.dtype) -> Iterator[Frames]:
    """Workers can find them until the block ends. The memory is freed with the tensor, however processes end."""
    address = Address(name="", inode=0, shape=tuple(shape), dtype=dtype, run=range(shape[0]))
    if sys.platform == "win32":
        address["name"] = f"splitreel-{secrets.token_hex(16)}"
        yield Frames(_map(address["name"], address), address)
    elif sys.platform == "linux":
        with open(os.memfd_create("splitreel-frames"), "r+b") as file:
            file.truncate(math.prod(shape) * dtype.itemsize)
            address["name"], address["inode"] = (
                f"/proc/{os.getpid()}/fd/{file.fileno()}",
                os.fstat(file.fileno()).st_ino,
            )
            yield Frames(_map(address["name"], address), address)
    else:
        yield Frames(torch.empty(tuple(shape), dtype=dtype, device="cpu"))


def open_frames(address: Address) -> torch.Tensor | None:
    """On a worker. None if the caller has given them up, as after a cancel: their name may be another file's by now."""
    run = slice(address["run"].start, address["run"].stop)
    if sys.platform == "win32":
        return _map(address["name"], address)[run]
    try:
        descriptor = os.open(address["name"], os.O_PATH)
    except OSError:
        return None
    try:
        path = f"/proc/self/fd/{descriptor}"
        is_same = os.readlink(path).startswith("/memfd:splitreel-frames") and os.stat(path).st_ino == address["inode"]
        return _map(path, address)[run] if is_same else None
    finally:
        os.close(descriptor)


def _map(name: str, address: Address) -> torch.Tensor:
    shape, dtype = address["shape"], address["dtype"]
    if sys.platform == "win32":
        mapping = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, tagname=name)
        return torch.frombuffer(mapping, dtype=dtype).view(shape)
    return torch.from_file(name, shared=True, size=math.prod(shape), dtype=dtype, device="cpu").view(shape)
