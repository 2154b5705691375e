"""From a user's `Settings` to the arguments of diffusers' LTX pipelines."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES, STAGE_2_DISTILLED_SIGMA_VALUES

from ..pipeline import UNSET, Settings, require_grid

_PIXELS_PER_CELL = 32
_FRAMES_PER_CELL = 8
_AUDIO_CELLS_PER_SECOND = 25


@dataclass(frozen=True)
class Recipe:
    """A stage's defaults. A distilled stage was trained for its `sigmas`, and runs unguided."""

    defaults: Settings
    sigmas: tuple[float, ...] = ()
    family_arguments: Mapping[str, Any] = field(default_factory=dict)

    def resolve(self, settings: Settings) -> Settings:
        """Fill in the defaults, and refuse what the model cannot take."""
        if self.defaults.audio_guidance is None and settings.audio_guidance is not None:
            raise ValueError(f"LTX-Video makes no sound, so it takes no audio_guidance. {UNSET} and run again.")
        if settings.guidance == 1 and settings.audio_guidance is None and self.defaults.audio_guidance:
            settings = replace(settings, audio_guidance=1.0)
        settings = replace(
            settings, **{name: getattr(self.defaults, name) for name, value in vars(settings).items() if value is None}
        )
        for name in ("guidance", "audio_guidance"):
            if (value := getattr(settings, name)) is not None and value < 1:
                raise ValueError(f"{name} is {value}, but must be at least 1, which turns it off.")
        assert settings.width and settings.height and settings.frames and settings.frame_rate
        require_grid("width", settings.width, _PIXELS_PER_CELL)
        require_grid("height", settings.height, _PIXELS_PER_CELL)
        require_grid("frames", settings.frames, _FRAMES_PER_CELL, 1)
        half_a_cell = settings.frame_rate / _AUDIO_CELLS_PER_SECOND / 2  # in frames
        if settings.audio_guidance is not None and settings.frames <= half_a_cell:
            raise ValueError(
                f"{settings.frames} frame(s) at {settings.frame_rate:g} fps are too short to have sound. "
                f"Use {frames_from(int(half_a_cell) + 1)} frames, or a lower frame_rate."
            )
        return settings

    def arguments(self, settings: Settings) -> dict[str, Any]:
        """For resolved `settings`."""
        arguments: dict[str, Any] = {
            "width": settings.width,
            "height": settings.height,
            "num_frames": settings.frames,
            "frame_rate": settings.frame_rate,
            "num_inference_steps": settings.steps,
            "guidance_scale": settings.guidance,
            **self.family_arguments,
        }
        if settings.audio_guidance is None:
            return arguments
        arguments["audio_guidance_scale"] = settings.audio_guidance
        if self.sigmas:
            arguments["sigmas"] = _resampled(self.sigmas, settings.steps or len(self.sigmas))
        if self.sigmas or settings.guidance == settings.audio_guidance == 1:
            # STG and modality guidance are on by default, and each costs a further call per step.
            for name, off in (("stg_scale", 0.0), ("modality_scale", 1.0), ("guidance_rescale", 0.0)):
                arguments |= {name: off, f"audio_{name}": off}
        return arguments


# diffusers' own defaults for these pipelines, and the schedules that it documents for distilled checkpoints.
VIDEO = Recipe(Settings(width=704, height=512, frames=161, frame_rate=25.0, steps=50, guidance=3.0))
FULL = Recipe(Settings(width=768, height=512, frames=121, frame_rate=24.0, steps=30, guidance=3.0, audio_guidance=7.0))


def _distilled(sigmas: list[float]) -> Recipe:
    return Recipe(replace(FULL.defaults, steps=len(sigmas), guidance=1.0, audio_guidance=1.0), tuple(sigmas))


DISTILLED = _distilled(DISTILLED_SIGMA_VALUES)
SECOND_STAGE = _distilled(STAGE_2_DISTILLED_SIGMA_VALUES)


# diffusers' defaults are those of LTX-2.3 and 2.5.
_FAMILY_ARGUMENTS = {"LTX-2.0": {"use_cross_timestep": False, "spatio_temporal_guidance_blocks": [29]}}


def for_model(family: str, schedule: dict[str, Any]) -> Recipe:
    """The first stage's recipe. Distilled checkpoints ship a scheduler that takes its sigmas as given."""
    if family == "LTX-Video":
        return VIDEO
    recipe = FULL if schedule.get("use_dynamic_shifting") else DISTILLED
    return replace(recipe, family_arguments=_FAMILY_ARGUMENTS.get(family, {}))


def second_stage(family: str) -> Recipe:
    return replace(SECOND_STAGE, family_arguments=_FAMILY_ARGUMENTS.get(family, {}))


def frames_from(least: int) -> int:
    """The shortest valid length of at least so many frames."""
    return least + (1 - least) % _FRAMES_PER_CELL


def first_frame(image: torch.Tensor, width: int, height: int) -> PIL.Image.Image:
    """The image, cropped about its centre to the video's shape. diffusers would stretch it; it does the resizing."""
    picture = PIL.Image.fromarray(image[..., :3].float().mul(255).round().clamp(0, 255).to(torch.uint8).cpu().numpy())
    scale = min(picture.width / width, picture.height / height)
    return PIL.ImageOps.fit(
        picture, (max(1, round(width * scale)), max(1, round(height * scale))), PIL.Image.Resampling.NEAREST
    )


def _resampled(sigmas: tuple[float, ...], steps: int) -> list[float]:
    """The same curve in another number of steps."""
    places = np.arange(steps) * len(sigmas) / steps
    return np.interp(places, np.arange(len(sigmas) + 1), [*sigmas, 0.0]).tolist()
