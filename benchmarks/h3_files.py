"""Small random MiniMax H3 transformers, in files that ComfyUI's stock loader accepts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import comfy.ops
import torch
from comfy.ldm.minimax.model import MiniMaxH3Model
from safetensors.torch import save_file

from ..comfyui.family import randomise

TINY: dict[str, Any] = {
    "hidden_size": 64,
    "num_layers": 2,
    "token_refiner_num_layers": 1,
    "num_attention_heads": 5,
    "attention_head_dim": 64,
    "ffn_hidden_size": 128,
    "text_dim": 48,
    "time_embed_hidden_size": 32,
    "time_embed_dim": 64,
    "rope_inv_freq_len": 8,
}
CURVES: dict[str, Any] = {"adaln_curve_grid": 65, "time_embed_dim": 8}  # in place of full AdaLN


def empty_transformer(dtype: torch.dtype = torch.float32, device: Any = "cpu", **sizes: Any) -> Any:
    """Of the released size, but for `sizes`."""
    network = MiniMaxH3Model(**sizes, dtype=dtype, device=device, operations=comfy.ops.disable_weight_init)
    return network.to(device).requires_grad_(False)


def write_transformer(path: Path, **changes: Any) -> None:
    """ComfyUI reads every size from the weights."""
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(randomise(empty_transformer(**TINY | changes)).state_dict(), path)
