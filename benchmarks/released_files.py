"""LTX-2.5's transformer at its released size, as a single file that ComfyUI's loader accepts."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..comfyui.families.ltx import tiny as ltx_tiny
from .synthetic import write_checkpoint

_PREFIX = "model.diffusion_model."
_INT8_FORMAT = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}).encode()
_INT8_SPREAD = 254 / math.sqrt(12)  # the standard deviation of evenly drawn int8 values


def write_transformer(
    path: Path, int8: bool, is_filled: Callable[[str], bool], device: torch.device, **changes: Any
) -> Path:
    """Matrices are random where `is_filled(name)`, and holes elsewhere. `changes` apply to the released config."""
    config = ltx_tiny.CONFIGS["2.5"] | ltx_tiny.FULL_SIZE | changes
    layout = dict(ltx_tiny.empty_transformer("2.5", torch.bfloat16, "meta", **config).state_dict())
    fixed = _quantise(layout) if int8 else {}
    generator = torch.Generator(device).manual_seed(0)

    def values(name: str, like: torch.Tensor) -> torch.Tensor | None:
        """As `ltx_tiny.randomise` does, keep activations near 1."""
        name = name.removeprefix(_PREFIX)
        is_matrix = like.ndim == 2 and name.endswith("weight")
        if name in fixed or (is_matrix and not is_filled(name)):
            return fixed.get(name)
        if like.dtype == torch.int8:
            return torch.randint(-127, 128, like.shape, dtype=torch.int8, device=device, generator=generator)
        noise = torch.randn(like.shape, device=device, generator=generator)
        return noise.mul_(like.shape[1] ** -0.5) if is_matrix else noise.mul_(0.1).add_(name.endswith("weight"))

    named = {_PREFIX + name: like for name, like in layout.items()}
    return write_checkpoint(path, named, values, {"config": json.dumps({"transformer": config})})


def _quantise(layout: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Turn the blocks' matrices into int8 in `layout`. Returns the scales and descriptions that this adds."""
    added = {}
    for name, like in layout.items():
        if name.startswith("transformer_blocks.") and name.endswith(".weight") and like.ndim == 2:
            rows, columns = like.shape
            layout[name] = like.to(torch.int8)
            added[f"{name}_scale"] = torch.full((rows, 1), columns**-0.5 / _INT8_SPREAD)
            added[name.removesuffix("weight") + "comfy_quant"] = torch.tensor(list(_INT8_FORMAT), dtype=torch.uint8)
    layout.update(added)
    return added
