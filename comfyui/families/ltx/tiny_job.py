"""A job for a tiny LTX outside a graph: files that ComfyUI's stock loaders accept, and a run of its sampler."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import comfy.nested_tensor
import comfy.sample
import comfy.samplers
import torch
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.lightricks.vae.na_diffusion_decoder import CausalDiffusionVAE
from safetensors.torch import save_file

from . import tiny

_SECOND_STAGE_SIGMA = 0.85
_AUDIO_LATENTS_PER_FRAME = 25 / 24
PREFIX = "model.diffusion_model."
Tensors = dict[str, torch.Tensor]


def stages(*steps: tuple[str, dict[str, Any]]) -> list[Any]:
    """`steps`, with one residual layer before, between and after."""
    residual = ("res_x", {"num_layers": 1})
    return [residual, *(stage for step in steps for stage in (step, residual))]


ENCODER = stages(
    ("compress_space_res", {"multiplier": 2}),
    ("compress_time_res", {"multiplier": 2}),
    *[("compress_all_res", {"multiplier": 1})] * 2,
)
_DECODER_STEPS = [("compress_space", 2), ("compress_time", 2), ("compress_all", 1), ("compress_all", 2)]
CONV_VAE = {
    "dims": 3,
    "in_channels": 3,
    "out_channels": 3,
    "latent_channels": 128,
    "norm_layer": "pixel_norm",
    "patch_size": 4,
    "latent_log_var": "uniform",
    "causal_decoder": False,
    "encoder_base_channels": 4,
    "encoder_blocks": ENCODER,
    "decoder_base_channels": 4,
    "decoder_blocks": stages(*[(kind, {"multiplier": multiplier}) for kind, multiplier in _DECODER_STEPS]),
    "timestep_conditioning": False,
    "spatial_padding_mode": "zeros",
}


def video_vae(family: str, config: dict[str, Any], prefix: str) -> Tensors:
    vae = CausalDiffusionVAE(config=config) if family == "2.5" else VideoVAE(config=config)
    return weights_of(tiny.randomise(vae), prefix)


def weights_of(module: torch.nn.Module, prefix: str) -> Tensors:
    return {prefix + name: weight.to(torch.bfloat16).contiguous() for name, weight in module.state_dict().items()}


def save(path: Path, weights: Tensors, config: dict[str, Any], **metadata: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, path, {"config": json.dumps(config), **metadata})


def sample(
    model: Any,
    size: tuple[int, int, int],
    cfg: float,
    steps: int,
    text_tokens: int = 128,
    start: list[torch.Tensor] | None = None,
    audio_tokens: int | None = None,
) -> list[torch.Tensor]:
    """The video and audio latents of a clip whose `size` is width, height and frames, or that refines `start`."""
    width, height, frames = size
    video = torch.zeros(1, 128, (frames - 1) // 8 + 1, height // 32, width // 32)
    audio = torch.zeros(1, 8, audio_tokens or round(frames * _AUDIO_LATENTS_PER_FRAME), 16)
    latent = comfy.nested_tensor.NestedTensor(start or [video, audio])
    shape = (2, 1, text_tokens, tiny.text_width(model.model.diffusion_model))
    texts = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    positive, negative = ([[text, {"frame_rate": 24.0}]] for text in texts)
    noise, sigmas = (
        comfy.sample.prepare_noise(latent, 0),
        torch.linspace(_SECOND_STAGE_SIGMA if start else 1, 0, steps + 1),
    )
    sampler = comfy.samplers.sampler_object("euler")
    result = comfy.sample.sample_custom(
        model, noise, cfg, sampler, sigmas, positive, negative, latent, disable_pbar=True, seed=0
    )
    return list(result.unbind())
