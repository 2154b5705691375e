"""Checkpoints of any size with made-up weights, written one tensor at a time."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from ..parallel.weights.checkpoint import SAFETENSORS_DTYPES

_DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}


def write_checkpoint(
    path: Path,
    layout: Mapping[str, torch.Tensor],
    values: Callable[[str, torch.Tensor], torch.Tensor | None],
    metadata: dict[str, str] | None = None,
) -> Path:
    """Write a safetensors file with the names, shapes and dtypes of `layout`, whose tensors may be on the meta device.

    Where `values(name, like)` gives None, the file gets a hole, which reads as zeros and takes no disk space.
    """
    header: dict[str, object] = {"__metadata__": metadata or {}}
    offsets, end = {}, 0
    for name, like in sorted(layout.items(), key=lambda item: -item[1].element_size()):  # keeps each one aligned
        offsets[name], end = end, end + like.nbytes
        header[name] = {"dtype": _DTYPE_NAMES[like.dtype], "shape": like.shape, "data_offsets": [offsets[name], end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    start = 8 + len(text)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(start + end)
        for name, offset in offsets.items():
            tensor = values(name, layout[name])
            if tensor is not None and tensor.numel():
                tensor = tensor.to("cpu", layout[name].dtype).contiguous()
                file.seek(start + offset)
                file.write((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr()))
    return path
