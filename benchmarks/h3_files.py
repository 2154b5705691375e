"""Random MiniMax H3 transformers and audio VAEs in the real formats, and the templates' call at its released size."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import comfy.ops
import comfy.sd
import comfy.utils
import torch
from comfy.ldm.minimax import audio_vae
from comfy.ldm.minimax.model import MiniMaxH3Model, PackedLayout
from safetensors.torch import save_file

from ..comfyui.family import randomise
from ..parallel.hooks import replaced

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
BLOCKS = 50
_AUDIO_SIZES = {"encoder_dim": 4, "latent_dim": 256, "decoder_dim": 128}
_TEXT_TOKENS = 512


def empty_transformer(dtype: torch.dtype = torch.float32, device: Any = "cpu", **sizes: Any) -> Any:
    """Of the released size, but for `sizes`."""
    with torch.device(device):  # for its buffers
        network = MiniMaxH3Model(**sizes, dtype=dtype, device=device, operations=comfy.ops.disable_weight_init)
    return network.requires_grad_(False)


def write_transformer(path: Path, **changes: Any) -> None:
    """ComfyUI reads every size from the weights."""
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(randomise(empty_transformer(**TINY | changes)).state_dict(), path)


def released_call(device: Any) -> dict[str, Any]:
    """A step at 864x480x124. The network reads the timestep's value, so that is on the host."""
    zeros = partial(torch.zeros, 1, dtype=torch.bfloat16, device=device)
    call = {"x": [zeros(24, 37, 30, 54), zeros(32, 2, 207)], "context": zeros(_TEXT_TOKENS, 5376)}
    payload = {"layout": PackedLayout(_TEXT_TOKENS, 37, 30, 54, 207)}
    return call | {"timestep": torch.tensor([500.0]), "minimax_payload": payload}


def write_audio_vae(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(randomise(audio_vae.MiniMaxH3AudioVAE(**_AUDIO_SIZES)).state_dict(), path)


def load_audio_vae(path: Path | str) -> Any:
    """As Load VAE does, but that builds the released size whatever the file holds."""
    with replaced(audio_vae, "MiniMaxH3AudioVAE", partial(audio_vae.MiniMaxH3AudioVAE, **_AUDIO_SIZES)):
        return comfy.sd.VAE(sd=comfy.utils.load_torch_file(str(path)))
