"""VAE Decode and VAE Decode (Tiled) through the launcher, against stock ComfyUI."""

from __future__ import annotations

from typing import Any

from ..comfyui.shared import installation
from ..workers.caller.config import ParallelConfig
from .decode import Case, Launched, compare, conv_blocks, diffusion_stages, on_gpu
from .harness import Row, Settings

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


def run(settings: Settings) -> list[Row]:
    found = installation.find_installation()
    assert found is not None
    installation.start(found.root, settings.device, {})
    return [row for case in _CASES if settings.wants(case.name(settings, _HOST)) for row in _race(settings, case)]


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
