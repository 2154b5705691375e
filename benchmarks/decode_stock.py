"""VAE Decode, VAE Decode (Tiled) and VAE Encode through the launcher, against stock ComfyUI."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..comfyui.shared import installation
from ..workers.caller.config import ParallelConfig
from .decode import Case, Launched, compare, conv_blocks, diffusion_stages, on_gpu
from .harness import Contender, Row, Settings, race

_HOST = "ComfyUI"
_CASES = (
    Case("plain", False, (4, 16, 24)),
    Case("plain", True, (2, 8, 12)),
    Case("tiled", False, (2, 7, 10), (16, 34, 60)),
    Case("tiled", True, (2, 7, 10), (16, 34, 60)),
    Case("small", False, (1, 2, 2), (1, 2, 2)),
    Case("small", True, (1, 1, 2), (1, 1, 2)),
)
# In latent cells. Those for GPUs are the node's defaults.
_CPU_TILES = {"tile_x": 4, "tile_y": 4, "overlap": 1, "tile_t": 8, "overlap_t": 1}
_GPU_TILES = _CPU_TILES | {"tile_x": 16, "tile_y": 16, "overlap": 2}


@dataclass(frozen=True)
class _FamilyJob:
    """Sizes are the video's: width, height, frames. On CPUs the VAEs are narrower."""

    family: str
    work: str
    cpu_size: tuple[int, int, int]
    gpu_size: tuple[int, int, int]

    def size(self, settings: Settings) -> tuple[int, int, int]:
        return self.gpu_size if on_gpu(settings) else self.cpu_size

    def name(self, settings: Settings) -> str:
        return f"{_HOST}, {self.family} {self.work}, {'x'.join(map(str, self.size(settings)))}"

    def vae(self, settings: Settings) -> Any:
        from . import h3_vae_files, ltx_files, vae_files

        if self.family == "H3":
            h3_vae_files.fit(settings.parallel_config())
        return ltx_files.load_vae(vae_files.write_vae(self.family, settings))

    def race(self, settings: Settings) -> list[Row]:
        from ..comfyui.caller.vae_proxy import launch_vae

        vae, (width, height, frames) = self.vae(settings), self.size(settings)
        launched, generator = launch_vae(vae, settings.parallel_config()), torch.Generator().manual_seed(0)
        if self.work == "encode":
            volume = torch.rand(frames, height, width, 3, generator=generator)
        else:
            length, cell = vae.downscale_ratio[0](frames), vae.spacial_compression_decode()
            volume = torch.randn(1, vae.latent_channels, length, height // cell, width // cell, generator=generator)
        stock = Contender(_HOST, partial(getattr(vae, self.work), volume))
        ours = Contender("all workers", partial(getattr(launched, self.work), volume), settings.parallel_config())
        rows = race(settings, self.name(settings), stock, ours)
        rows[1].note = launched.handle.executor.notes[self.work]
        return rows


_FAMILY_JOBS = (
    _FamilyJob("H3", "decode", (448, 256, 39), (864, 480, 124)),
    _FamilyJob("Wan", "decode", (416, 240, 9), (832, 480, 81)),
    _FamilyJob("LTX", "decode", (352, 160, 25), (640, 352, 25)),
    _FamilyJob("H3", "encode", (448, 128, 17), (864, 480, 124)),
    _FamilyJob("Wan", "encode", (416, 240, 9), (832, 480, 81)),
    _FamilyJob("LTX", "encode", (768, 512, 25), (768, 512, 121)),
)


def run(settings: Settings) -> list[Row]:
    found = installation.find_installation()
    assert found is not None
    installation.start(found.root, settings.device, {})
    rows = [row for case in _CASES if settings.wants(case.name(settings, _HOST)) for row in _race(settings, case)]
    return rows + [row for job in _FAMILY_JOBS if settings.wants(job.name(settings)) for row in job.race(settings)]


def _race(settings: Settings, case: Case) -> list[Row]:
    from ..comfyui.caller.vae_proxy import launch_vae
    from . import ltx_files

    if case.diffusion:
        vae = ltx_files.diffusion(settings.folder, *diffusion_stages(settings))
    else:
        vae = ltx_files.convolutional(settings.folder, *conv_blocks(settings))
    latent, tiles = case.latent(settings, vae.latent_channels), _GPU_TILES if on_gpu(settings) else _CPU_TILES

    def decode(vae: Any) -> Any:
        return vae.decode_tiled(latent, **tiles) if case.kind == "tiled" else vae.decode(latent)

    def launch(parallel_config: ParallelConfig) -> Launched:
        launched = launch_vae(vae, parallel_config)
        return Launched(lambda: decode(launched), lambda: launched.handle)

    return compare(settings, case, _HOST, lambda: decode(vae), launch)
