"""The sizes, lengths and frame rates that MAGI-2 can make, and the defaults for each stage."""

from dataclasses import replace
from types import MappingProxyType

from ..pipeline import UNSET, Settings, Tier, require_grid
from .config import Sampling
from .latents import FRAMES_PER_LATENT, PIXELS_PER_CELL, Grid

_PREVIEW_SIZE, _REFINED_SIZE = (896, 512), (1920, 1088)
TIERS = MappingProxyType(
    {"272p": Tier((448, 256)), "540p": Tier(_PREVIEW_SIZE), "1080p": Tier(_PREVIEW_SIZE, _REFINED_SIZE)}
)
TRAINED_FRAMES = 125
_PREVIEW_RATE = 12.5
_AUDIO_LATENT_RATE = 25


def preview_settings(given: Settings, sampling: Sampling) -> Settings:
    """`given` with the defaults filled in, or a ValueError."""
    settings = replace(
        given,
        width=given.width or _PREVIEW_SIZE[0],
        height=given.height or _PREVIEW_SIZE[1],
        frames=given.frames or TRAINED_FRAMES,
        frame_rate=_fixed("preview's frame_rate", given.frame_rate, _PREVIEW_RATE),
        steps=given.steps or sampling.steps,
        guidance=given.guidance or sampling.video_guidance,
        audio_guidance=given.audio_guidance or sampling.audio_guidance,
    )
    image = given.image
    if image is not None and (image.ndim != 3 or image.shape[2] != 3 or not image.numel()):
        raise ValueError(f"The image has shape {list(image.shape)}, but must be [height, width, 3].")
    return _checked(settings)


def refiner_settings(given: Settings, preview: Settings, sampling: Sampling) -> Settings:
    """The refining stage after `preview`, whose seed and image carry on. The sound is not refined."""
    assert preview.width and preview.height and preview.frames
    if preview.frame_rate != _PREVIEW_RATE:
        raise ValueError("This video has been refined already, and MAGI-2 refines once. Decode it as it is.")
    if given.audio_guidance is not None:
        raise ValueError("MAGI-2's refiner leaves the sound as it is. Leave out its audio_guidance.")
    if given.image is not None and given.image is not preview.image:
        raise ValueError("MAGI-2's refiner takes no image. Give the image to the sampling stage.")
    # As 540p grows to 1080p, whichever way up the video is.
    growth = [after / before for before, after in zip(_PREVIEW_SIZE, _REFINED_SIZE, strict=True)]
    across, down = growth if preview.width >= preview.height else growth[::-1]
    settings = replace(
        preview,
        width=given.width or round(preview.width * across / PIXELS_PER_CELL) * PIXELS_PER_CELL,
        height=given.height or round(preview.height * down / PIXELS_PER_CELL) * PIXELS_PER_CELL,
        frames=int(_fixed("refiner's frames", given.frames, 2 * preview.frames - 1)),
        frame_rate=_fixed("refiner's frame_rate", given.frame_rate, 2 * _PREVIEW_RATE),
        steps=given.steps or sampling.refiner_steps,
        guidance=given.guidance or sampling.refiner_guidance,
        audio_guidance=None,
        loras=given.loras,
    )
    return _checked(settings)


def grid_for(settings: Settings) -> Grid:
    assert settings.frames and settings.height and settings.width
    frames = (settings.frames - 1) // FRAMES_PER_LATENT + 1
    return frames, settings.height // PIXELS_PER_CELL, settings.width // PIXELS_PER_CELL


def audio_length(preview: Settings) -> int:
    assert preview.frames
    return round(preview.frames / _PREVIEW_RATE * _AUDIO_LATENT_RATE)


def _fixed(name: str, given: float | None, only: float) -> float:
    if given not in (None, only):
        raise ValueError(f"The MAGI-2 {name} must be {only:g}, not {given:g}. {UNSET} to get that.")
    return only


def _checked(settings: Settings) -> Settings:
    assert settings.width and settings.height and settings.frames
    if settings.loras:
        raise ValueError("MAGI-2 takes no LoRAs. Remove the LoRA.")
    require_grid("width", settings.width, PIXELS_PER_CELL)
    require_grid("height", settings.height, PIXELS_PER_CELL)
    require_grid("frames", settings.frames, FRAMES_PER_LATENT, 1)
    return settings
