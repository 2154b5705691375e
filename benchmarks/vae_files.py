"""Each family's VAE for the benchmarks: as released on GPUs, and narrower on CPUs."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from . import h3_vae_files, ltx_files, wan_files
from .decode import conv_blocks
from .harness import Settings


@cache
def write_vae(family: str, settings: Settings) -> Path:
    path = settings.folder / f"models/vae/{family}.safetensors"
    if family == "H3":
        h3_vae_files.write_vae(path, settings.pick(h3_vae_files.RELEASED, h3_vae_files.SCALE, h3_vae_files.TINY))
    elif family == "Wan":
        wan_files.write_vae(path, width=settings.pick(96, 24, 4))
    else:
        width, layers = (4, 1) if settings.tiny else conv_blocks(settings)
        ltx_files.write_video_vae(path, "2.3", ltx_files.conv_config(width, layers) | {"encoder_base_channels": width})
    return path
