"""Small random transformers and VAEs, in files that ComfyUI's stock loaders accept."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.ops
import comfy.sd
import comfy.utils
import torch
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.lightricks.vae.na_diffusion_decoder import LTX_24_VAE_CONFIG, CausalDiffusionVAE
from safetensors.torch import save_file

from ..comfyui.families.ltx import tiny as ltx_tiny

PREFIX = "model.diffusion_model."
Tensors = dict[str, torch.Tensor]


def stages(*steps: tuple[str, dict[str, Any]]) -> list[Any]:
    """`steps`, with one residual layer before, between and after."""
    residual = ("res_x", {"num_layers": 1})
    return [residual, *(stage for step in steps for stage in (step, residual))]


_ENCODER = stages(
    ("compress_space_res", {"multiplier": 2}),
    ("compress_time_res", {"multiplier": 2}),
    *[("compress_all_res", {"multiplier": 1})] * 2,
)
_DECODER_STEPS = [("compress_space", 2), ("compress_time", 2), ("compress_all", 1), ("compress_all", 2)]
_CONV_VAE = {
    "dims": 3,
    "in_channels": 3,
    "out_channels": 3,
    "latent_channels": 128,
    "norm_layer": "pixel_norm",
    "patch_size": 4,
    "latent_log_var": "uniform",
    "causal_decoder": False,
    "encoder_base_channels": 4,
    "encoder_blocks": _ENCODER,
    "decoder_base_channels": 4,
    "decoder_blocks": stages(*[(kind, {"multiplier": multiplier}) for kind, multiplier in _DECODER_STEPS]),
    "timestep_conditioning": False,
    "spatial_padding_mode": "zeros",
}
VAE_CONFIGS: dict[str, dict[str, Any]] = {
    "2.3": _CONV_VAE,
    "2.5": {
        "model_output_type": "x0",
        "encoder": {"out_channels": 128, "blocks": _ENCODER, "base_channels": 4, "latent_log_var": "constant"},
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


def write_transformer(path: Path, family: str, **changes: Any) -> None:
    save(
        path,
        weights_of(ltx_tiny.transformer(family, **changes), PREFIX),
        {"transformer": ltx_tiny.CONFIGS[family] | changes},
    )


def write_video_vae(path: Path, family: str, config: dict[str, Any]) -> None:
    save(path, video_vae(family, config, ""), {"vae": config})


def video_vae(family: str, config: dict[str, Any], prefix: str) -> Tensors:
    vae = CausalDiffusionVAE(config=config) if family == "2.5" else VideoVAE(config=config)
    return weights_of(ltx_tiny.randomise(vae), prefix)


def weights_of(module: torch.nn.Module, prefix: str) -> Tensors:
    return {prefix + name: weight.to(torch.bfloat16).contiguous() for name, weight in module.state_dict().items()}


def save(path: Path, weights: Tensors, config: dict[str, Any], **metadata: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, path, {"config": json.dumps(config), **metadata})


def convolutional(folder: Path, width: int, layers: int) -> Any:
    """With LTX-2.3's blocks, of `layers` layers each."""
    config = VAE_CONFIGS["2.3"]
    blocks = [(kind, {"num_layers": layers} if kind == "res_x" else step) for kind, step in config["decoder_blocks"]]
    return _load(folder, "2.3", config | {"decoder_base_channels": width, "decoder_blocks": blocks})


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
