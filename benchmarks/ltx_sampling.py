"""ComfyUI's own loader and sampler on a tiny LTX-2.5, outside a server."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import comfy.nested_tensor
import comfy.sample
import comfy.samplers
import comfy.sd
import torch

from ..comfyui.families.ltx import tiny as ltx_tiny
from . import ltx_files

_SECOND_STAGE_SIGMA = 0.85
_AUDIO_LATENTS_PER_FRAME = 25 / 24


def load(folder: Path, **changes: Any) -> Any:
    path = folder / "tiny-ltx-2.5.safetensors"
    ltx_files.write_transformer(path, "2.5", **changes)
    return comfy.sd.load_diffusion_model(str(path))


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
    shape = (2, 1, text_tokens, ltx_tiny.text_width(model.model.diffusion_model))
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
