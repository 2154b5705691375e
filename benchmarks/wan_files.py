"""Small random Wan transformers and VAEs, in files that ComfyUI's stock loaders accept."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import comfy.ops
import torch
from comfy.ldm.wan import model, vae

from ..comfyui.family import randomise
from .ltx_files import save, weights_of

TINY = {"dim": 160, "ffn_dim": 192, "num_heads": 5, "num_layers": 2, "text_dim": 48}
FULL_SIZE = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40, "text_dim": 4096}  # the 14B
VAE_SHAPE = {"z_dim": 16, "temperal_downsample": [False, True, True]}


def empty_transformer(
    kind: Any = model.WanModel, dtype: torch.dtype = torch.float32, device: Any = "cpu", **changes: Any
) -> Any:
    return kind(**TINY | changes, dtype=dtype, device=device, operations=comfy.ops.disable_weight_init)


def write_transformer(path: Path, kind: Any = model.WanModel, seed: int = 0, **changes: Any) -> None:
    """ComfyUI reads most sizes from the weights, and the others from the file's metadata."""
    sizes = {name: value for name, value in (TINY | changes).items() if name in ("num_heads", "text_dim")}
    save(path, weights_of(randomise(empty_transformer(kind, **changes), seed), ""), {"transformer": sizes})


def write_vae(path: Path, network: Any = None, width: int = 8) -> None:
    """By default Wan 2.1's, whose released `width` is 96."""
    weights = weights_of(randomise(network or vae.WanVAE(dim=width, **VAE_SHAPE)), "")
    save(path, {name: weight + name.endswith("gamma") for name, weight in weights.items()}, {})
