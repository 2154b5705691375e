"""diffusers' LTX decoders on the workers, against the same models in one process."""

from __future__ import annotations

import copy
from typing import Any

import diffusers
import torch

from ..models.diffusers_ltx.decode import decode_on_workers
from ..models.diffusers_ltx.vae import use_neighbourhood_kernel
from ..workers.caller.config import ParallelConfig
from ..workers.caller.model_handle import ModelHandle
from .decode import Case, Launched, compare, conv_blocks, diffusion_stages, on_gpu
from .harness import Row, Settings

_HOST = "diffusers"
_CASES = (
    Case("plain", False, (4, 16, 24)),
    Case("plain", True, (3, 7, 8)),
    Case("tiled", False, (2, 8, 12), (16, 34, 60)),
    Case("tiled", True, (3, 7, 7), (16, 34, 60)),
    Case("small", False, (1, 2, 2), (1, 2, 2)),
)
# In pixels. GPUs take diffusers' defaults.
_CPU_TILES = {
    "tile_sample_min_height": 160,
    "tile_sample_min_width": 160,
    "tile_sample_stride_height": 128,
    "tile_sample_stride_width": 128,
}


def run(settings: Settings) -> list[Row]:
    return [row for case in _CASES if settings.wants(case.name(settings, _HOST)) for row in _race(settings, case)]


def _race(settings: Settings, case: Case) -> list[Row]:
    torch.manual_seed(0)
    model = _diffusion(settings) if case.diffusion else _convolutional(settings)
    model = model.eval().to(settings.device)
    model = model.bfloat16() if on_gpu(settings) else model
    if case.kind == "tiled":
        model.enable_tiling(**{} if on_gpu(settings) else _CPU_TILES)
    latent = case.latent(settings, model.config.latent_channels).to(settings.device, model.dtype)

    def decode(model: Any) -> Any:
        torch.manual_seed(1)
        return model.decode(latent).sample

    def launch(parallel_config: ParallelConfig) -> Launched:
        twin = copy.copy(model)
        decoding = decode_on_workers(twin, parallel_config)

        def handle() -> ModelHandle:
            assert decoding.handle is not None
            return decoding.handle

        return Launched(lambda: decode(twin), handle)

    return compare(settings, case, _HOST, lambda: decode(model), launch)


def _diffusion(settings: Settings) -> Any:
    head_dim, widths, depths = diffusion_stages(settings)
    model = diffusers.LTX2VideoDiffusionDecoderModel(
        decoder_head_dim=head_dim, decoder_stage_channels=widths, decoder_stage_depths=depths
    )
    # diffusers' default attention cannot decode this size, so the baseline has the workers' kernel too.
    use_neighbourhood_kernel(model)
    return model


def _convolutional(settings: Settings) -> Any:
    width, layers = conv_blocks(settings)
    return diffusers.AutoencoderKLLTX2Video(
        block_out_channels=(16, 16, 32, 32),  # the encoder's, which never runs
        layers_per_block=(1,) * 5,
        decoder_block_out_channels=(2 * width, 4 * width, 8 * width),
        decoder_layers_per_block=(layers,) * 4,
        decoder_causal=False,
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
    )
