"""Recognising a model that ComfyUI-GGUF has loaded, and describing it to the workers."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import nn

from ...parallel.files import file_ref
from ..shared import installation, pickling
from ..shared.gguf_files import SentDequantiser
from ..shared.loaders import GGUF, Origin, model_name


def pack_of(layer: nn.Module) -> str | None:
    """The package of ComfyUI-GGUF, if `layer` is one of its linear layers."""
    reader = getattr(type(layer), "get_weight", None)
    is_gguf = "dequantize_tensor" in getattr(reader, "__globals__", {})
    return type(layer).__module__.partition(".")[0] if is_gguf else None


def dequantiser_of(layer: Any) -> SentDequantiser:
    function = type(layer).get_weight.__globals__["dequantize_tensor"]
    pickled = pickling.dumps((function, layer.dequant_dtype, layer.patch_dtype), {})
    return {"code": pickled.data, "tensors": pickled.tensors}


def describe(path: Path, base: Any) -> Origin:
    """`base` is the BaseModel that the pack built. Its settings go along: not every version reads the file's."""
    config, names_by_dtype = base.model_config, defaultdict(list)
    # The pack widens some tensors, and ComfyUI casts others unless its VRAM is dynamic.
    for name, weight in base.diffusion_model.named_parameters():
        if weight.is_floating_point():
            names_by_dtype[weight.dtype].append(name)
    options = {"family": type(config).__name__, "config": config.unet_config, "cast": base.manual_cast_dtype}
    return {
        "comfyui": installation.describe(),
        "loader": GGUF,
        "file": file_ref(path, model_name(str(path), ("diffusion_models",))),
        "options": options | {"names_by_dtype": dict(names_by_dtype)},
        "index": None,
        "dtype": base.diffusion_model.dtype,
    }
