"""A GGUF file that ComfyUI-GGUF has loaded, and that pack's function on its way to the workers."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch

_PREFIX = "model.diffusion_model."


class Stored(NamedTuple):
    data: torch.Tensor
    quantisation: Any  # the gguf package's type, or None if `data` holds the values themselves


class SentDequantiser(TypedDict):
    code: bytes
    tensors: list[torch.Tensor]  # its lookup tables


def map_file(path: Path) -> dict[str, Stored]:
    """The network's tensors by name, as views of a read-only mapping."""
    import gguf  # ComfyUI-GGUF requires it

    kinds, tensors, stored = gguf.GGMLQuantizationType, {}, gguf.GGUFReader(path).tensors
    for tensor in [each for each in stored if each.name.startswith(_PREFIX)] or stored:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            data, quantisation = torch.from_numpy(tensor.data), tensor.tensor_type
        if quantisation == kinds.BF16 and data.ndim == 1:
            data, quantisation = data.view(torch.bfloat16), None
        is_plain = quantisation in (kinds.F32, kinds.F16)
        tensors[tensor.name.removeprefix(_PREFIX)] = Stored(data, None if is_plain else quantisation)
    return tensors
