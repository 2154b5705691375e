"""Stock VAEs of a chosen size with random weights, for benchmarks. Their encoders are tiny."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.sd
import comfy.utils
from comfy.ldm.lightricks.vae.na_diffusion_decoder import LTX_24_VAE_CONFIG

from . import ltx_files


def convolutional(folder: Path, width: int, layers: int) -> Any:
    """With LTX-2.3's blocks, of `layers` layers each."""
    config = ltx_files.VAE_CONFIGS["2.3"]
    blocks = [(kind, {"num_layers": layers} if kind == "res_x" else step) for kind, step in config["decoder_blocks"]]
    return _load(folder, "2.3", config | {"decoder_base_channels": width, "decoder_blocks": blocks})


def diffusion(folder: Path, head_dim: int, widths: Sequence[int], depths: Sequence[int]) -> Any:
    """With LTX-2.5's windows and upsamplers."""
    decoder = LTX_24_VAE_CONFIG["decoder"] | {"head_dim": head_dim, "stage_channels": widths, "stage_depths": depths}
    return _load(folder, "2.5", ltx_files.VAE_CONFIGS["2.5"] | {"decoder": decoder})


def _load(folder: Path, family: str, config: dict[str, Any]) -> Any:
    """As Load VAE would, from a file that stays in `folder` for the workers."""
    path = folder / f"vae-{family}.safetensors"
    if not path.exists():
        ltx_files.write_video_vae(path, family, config)
    weights, metadata = comfy.utils.load_torch_file(str(path), return_metadata=True)
    vae = comfy.sd.VAE(sd=weights, metadata=metadata)
    vae.patcher.cached_patcher_init = (comfy.sd.load_vae_patcher, (str(path), metadata, None))
    return vae
