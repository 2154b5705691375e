"""Stopping a pipeline at the first stage that gives NaN or infinity, which would end as a black video."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from ..parallel.weights.checkpoint import map_safetensors
from .pipeline import Lora

logger = logging.getLogger("splitreel")


def is_finite(tensor: torch.Tensor) -> bool:
    """With no copy, as a video can be several gigabytes. NaN spreads to both extremes."""
    tensor = tensor.float() if tensor.element_size() == 1 else tensor
    return tensor.numel() == 0 or bool(tensor.amin().isfinite() and tensor.amax().isfinite())


def require_finite(tensor: torch.Tensor, stage: str, part: str, loras: Sequence[Lora] = (), advice: str = "") -> None:
    """`part` is the folder of the weights that `stage` ran, and `advice` what to try before blaming them."""
    if is_finite(tensor):
        return
    problem = f"{stage} gave values that are not finite"
    for lora in loras:
        path = Path(lora.file["path"])
        if name := next((name for name, weight in map_safetensors(path).items() if not is_finite(weight)), None):
            raise RuntimeError(f"{problem}: the LoRA {path.name} holds NaN or infinity in {name}. Use another save.")
    lower = "Lower the LoRA's strength. " if loras else ""
    raise RuntimeError(f"{problem}. {lower}{advice}The weights in {part}/ may be damaged: download them again.")


def require_finite_step(latents: torch.Tensor, step: int, part: str, loras: Sequence[Lora] = ()) -> None:
    require_finite(latents, f"Step {step}", part, loras, "Lower the guidance, or set kernel to torch. ")


def sound_if_finite(sound: torch.Tensor, parts: str) -> torch.Tensor | None:
    if is_finite(sound):
        return sound
    logger.warning(
        "The sound has values that are not finite, so the video has no sound. Lower audio_guidance or the LoRA's "
        "strength. The weights in %s may be damaged: download them again.",
        parts,
    )
    return None
