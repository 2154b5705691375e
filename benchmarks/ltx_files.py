"""Small random transformers and VAEs, in files that ComfyUI's stock loaders accept."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.sd
import comfy.utils
from comfy.ldm.lightricks.vae.na_diffusion_decoder import LTX_24_VAE_CONFIG

from ..comfyui.families.ltx import tiny as ltx_tiny
from ..comfyui.families.ltx.tiny_job import CONV_VAE, ENCODER, PREFIX, save, video_vae, weights_of
from ..comfyui.families.ltx.tiny_job import Tensors as Tensors
from ..comfyui.families.ltx.tiny_job import stages as stages

VAE_CONFIGS: dict[str, dict[str, Any]] = {
    "2.3": CONV_VAE,
    "2.5": {
        "model_output_type": "x0",
        "encoder": {"out_channels": 128, "blocks": ENCODER, "base_channels": 4, "latent_log_var": "constant"},
        "decoder": {
            "head_dim": 16,
            "stage_channels": [64, 64, 32, 32, 32],
            "stage_depths": [1, 1, 1, 1, 2],
            "stage_kernels": [[3, 3, 3], [3, 3, 3], [3, 5, 5], [3, 5, 5], [5, 5, 5]],
            "upsamples": [[[1, 2, 2], 1], [[2, 1, 1], 2], [[2, 2, 2], 1], [[2, 2, 2], 1]],
            "stage5_kernel": [5, 5, 5],
            "t_emb_dim": 32,
            "default_num_inference_steps": 1,
        },
    },
}


def write_transformer(path: Path, family: str, **changes: Any) -> int:
    """Returns the width of its text."""
    network = ltx_tiny.transformer(family, **changes)
    save(path, weights_of(network, PREFIX), {"transformer": ltx_tiny.CONFIGS[family] | changes})
    return ltx_tiny.text_width(network)


def write_video_vae(path: Path, family: str, config: dict[str, Any]) -> None:
    save(path, video_vae(family, config, ""), {"vae": config})


def conv_config(width: int, layers: int) -> dict[str, Any]:
    """With LTX-2.3's blocks, of `layers` layers each."""
    config = VAE_CONFIGS["2.3"]
    blocks = [(kind, {"num_layers": layers} if kind == "res_x" else step) for kind, step in config["decoder_blocks"]]
    return config | {"decoder_base_channels": width, "decoder_blocks": blocks}


def convolutional(folder: Path, width: int, layers: int) -> Any:
    return _load(folder, "2.3", conv_config(width, layers))


def diffusion(folder: Path, head_dim: int, widths: Sequence[int], depths: Sequence[int]) -> Any:
    """With LTX-2.5's windows and upsamplers."""
    decoder = LTX_24_VAE_CONFIG["decoder"] | {"head_dim": head_dim, "stage_channels": widths, "stage_depths": depths}
    return _load(folder, "2.5", VAE_CONFIGS["2.5"] | {"decoder": decoder})


def _load(folder: Path, family: str, config: dict[str, Any]) -> Any:
    path = folder / f"vae-{family}.safetensors"
    if not path.exists():
        write_video_vae(path, family, config)
    return load_vae(path)


def load_vae(path: Path) -> Any:
    """As Load VAE would. The file must stay, for the workers."""
    weights, metadata = comfy.utils.load_torch_file(str(path), return_metadata=True)
    vae = comfy.sd.VAE(sd=weights, metadata=metadata)
    vae.patcher.cached_patcher_init = (comfy.sd.load_vae_patcher, (str(path), metadata, None))
    return vae
