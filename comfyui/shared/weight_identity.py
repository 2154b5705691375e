"""Telling whether two processes hold the same weight. One that lies untouched in a mapped file needs no reading."""

from __future__ import annotations

import bisect
import contextlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3
from torch import Tensor, nn

from ...parallel.group import as_bytes
from ...parallel.weights.checkpoint import mapped_files
from ...parallel.weights.inventory import take_apart

_SMALL_BYTES = 1 << 16  # such as a scale, which loaders copy or not as they please
_MAPPING = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) r(.).. ([0-9a-f]+) \S+ \d+ +(/.*\.(?:safetensors|sft|gguf))$", re.M)
_WRITTEN = re.compile(r"^Anonymous: +(\d+) kB.*?^Swap: +(\d+) kB", re.M | re.S)
PLACE = "@"  # in an identity that says where a weight lies


class _Region(NamedTuple):
    start: int
    stop: int
    inode: int
    offset: int


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    named = chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    return {name.replace("_orig_mod.", ""): weight for name, weight in named}


def digest_of(weight: Tensor) -> str:
    """Of every byte."""
    return " ".join(map(_digest, _pieces(weight)))


def has_bytes_of(weight: Tensor, stored: Tensor, at_a_glance: bool = False) -> bool:
    """Whether `weight` is `stored`, perhaps cast. A glance reads three short runs, to tell one file from another."""
    live, *scales = _pieces(weight)
    if live.numel() != stored.numel():
        return at_a_glance and (bool(scales) or live.dtype != stored.dtype)  # repacked or widened as it loads
    if at_a_glance:
        length = min(live.numel(), 32)
        runs = (3, length), ((live.numel() - length) // 2, 1)
        live, stored = (each.contiguous().as_strided(*runs) for each in (live, stored))
    return _digest(live.flatten()) == _digest(stored.to(live.dtype).flatten())


def places_of(weights: Mapping[str, Tensor]) -> dict[str, str]:
    """The identities of those weights that are views of a file, and cannot have been written."""
    mappings, places = _Mappings(), {}
    for name, weight in weights.items():
        pieces = _pieces(weight)
        found = [mappings.place_of(piece) if piece.nbytes >= _SMALL_BYTES else "" for piece in pieces]
        if any(found) and None not in found:
            places[name] = " ".join(place or _digest(piece) for place, piece in zip(found, pieces, strict=True))
    return places


def _pieces(weight: Tensor) -> list[Tensor]:
    return [piece.as_subclass(Tensor) for piece in take_apart(weight)[0]]


def _digest(piece: Tensor) -> str:
    hasher = blake3(max_threads=blake3.AUTO if piece.nbytes >= 1 << 22 else 1)
    if piece.numel() and not piece.is_meta:
        hasher.update(as_bytes(piece.cpu().contiguous()).numpy().data)
    return f"{piece.dtype}{list(piece.shape)}{hasher.hexdigest(12)}"


class _Mappings:
    def place_of(self, piece: Tensor) -> str | None:
        if not (piece.is_cpu and piece.is_contiguous()):
            return None
        address, storage = piece.data_ptr(), piece.untyped_storage()
        if in_file := getattr(storage, "_comfy_tensor_file_slice", None):  # ComfyUI's own read-only mapping
            inode = os.fstat(in_file.file_ref.fileno()).st_ino
            region = _Region(storage.data_ptr(), storage.data_ptr() + in_file.size, inode, in_file.offset)
        else:
            index = bisect.bisect(self._regions, (address + 1,))
            region = self._regions[index - 1] if index else _Region(0, 0, 0, 0)
        if address + piece.nbytes > region.stop:
            return None
        return f"{piece.dtype}{list(piece.shape)}{PLACE}{region.inode}+{region.offset + address - region.start}"

    @cached_property
    def _regions(self) -> list[_Region]:
        own = (_Region(start, start + size, inode, 0) for start, size, inode in mapped_files())
        return sorted({*own, *(_unwritten_mappings() if sys.platform == "linux" else ())})


def _unwritten_mappings() -> Iterator[_Region]:
    """Those that are read-only, and those that copy on write but have not had to."""
    text = os.fsdecode(Path("/proc/self/maps").read_bytes())
    if any(match[3] == "w" for match in _MAPPING.finditer(text)):
        text = os.fsdecode(Path("/proc/self/smaps").read_bytes())
    for match in _MAPPING.finditer(text):
        written = _WRITTEN.search(text, match.end())
        if written is None or written.groups() == ("0", "0"):
            with contextlib.suppress(OSError):
                yield _Region(int(match[1], 16), int(match[2], 16), os.stat(match[5]).st_ino, int(match[4], 16))
