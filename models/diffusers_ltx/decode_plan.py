"""Stand-ins for a diffusers decoder, with which diffusers' own `decode` does the tiling and the blending.

`decode` runs twice. The first time, the stand-in notes each tile and its noise, and returns empty tensors. The
second time, it returns what the workers made of those tiles.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor

from ..decode.driver import Tile
from .vae import layers_of

Grid = tuple[int, ...]  # frames, height, width


class StandIn:
    """For a convolutional decoder. It notes `tiles` until it is given `outputs`."""

    def __init__(self, model: Any) -> None:
        self.tiles: list[Tile] = []
        self.outputs: Iterator[torch.Tensor] | None = None
        self.whole: dict[str, Any] | None = None
        self._model, self._decoder = model, model.decoder

    def __call__(self, latent: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.outputs is not None:
            return next(self.outputs)
        size = latent.shape[3], latent.shape[4]
        frames = (latent.shape[2] - 1) * self._model.temporal_compression_ratio + 1
        noise = [tensor.cpu() for tensor in self._draw(latent, frames, kwargs.pop("generator", None))]
        return self._note(Tile(size, len(latent) * frames, latent, noise, {"args": args, "kwargs": kwargs}))

    def _draw(self, latent: torch.Tensor, frames: int, generator: Any) -> list[torch.Tensor]:
        """LTX-Video 0.9.1 adds a plane of noise from the global generator after each convolution of some blocks."""
        layers, noise = layers_of(self._decoder), []
        for block in self._decoder.modules():
            if getattr(block, "per_channel_scale1", None) is not None:
                down, across = layers.levels[layers.level_of(block)].scale
                plane = latent.shape[3] * down, latent.shape[4] * across
                noise += [torch.randn(plane, device=latent.device, dtype=latent.dtype) for _ in range(2)]
        return noise

    def _note(self, tile: Tile) -> torch.Tensor:
        self.tiles.append(tile)
        return torch.empty((0,) * 5)


@dataclass(frozen=True)
class _Features:
    """What the early stages would return, [B, T, H, W, C], or the `box` of it that one tile takes."""

    shape: tuple[int, ...]
    box: tuple[slice, ...] = ()

    def __getitem__(self, index: tuple[slice, ...]) -> _Features:
        lengths = [len(range(length)[shard]) for length, shard in zip(self.shape, index, strict=False)]
        return _Features((*lengths, self.shape[-1]), index[1:])


class DiffusionStandIn(StandIn):
    """For the diffusion decoder, whose tiling loop calls the stages one by one and draws each tile's noise itself."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    @property
    def out_channels(self) -> int:
        # With no channels, the second run's draws are empty and leave the generator where the first run did.
        return self._decoder.out_channels if self.outputs is None else 0

    def forward_stages_1_to_3(self, latent: torch.Tensor) -> _Features:
        frames, height, width = self._early_grid(latent)
        batch, channels = len(latent), self._decoder.upsamples[-2].out_channels
        self.whole = {"latent": latent, "shape": (batch, frames, channels, height, width)}
        return _Features((batch, frames, height, width, channels))

    def forward_stage_4(self, tile: _Features, **options: bool) -> torch.Tensor:
        self._tile, self._stage_4 = tile, options
        advice = "Make the tiles larger, or the video longer."
        return torch.empty(tile.shape[0], *self._late_grid(tile.shape[1:4], advice, **options), 0)

    def denoise(self, context: torch.Tensor, noise: torch.Tensor, steps: int) -> torch.Tensor:
        if self.outputs is not None:
            return next(self.outputs)
        options = {"box": self._tile.box, "stage_4": self._stage_4, "steps": steps}
        size = self._tile.shape[2], self._tile.shape[3]
        return self._note(Tile(size, len(context) * context.shape[1], None, [noise.cpu()], options))

    def _draw(self, latent: torch.Tensor, frames: int, generator: Any) -> list[torch.Tensor]:
        _, height, width = self._late_grid(self._early_grid(latent), self._least_video())
        patch = self._decoder.patch_size
        shape = len(latent), self._decoder.out_channels, frames, height * patch, width * patch
        return [randn_tensor(shape, generator=generator, device=latent.device, dtype=latent.dtype)]

    def _early_grid(self, latent: torch.Tensor) -> Grid:
        decoder = self._decoder
        grid: Grid = (latent.shape[2] + decoder.trailing_pad_latent_frames, *latent.shape[3:])
        for blocks, upsampler in zip(decoder.det_stages[:-1], decoder.upsamples[:-1], strict=True):
            _require_window(grid, blocks, self._least_video())
            grid = _upsampled(grid, upsampler.stride, True)
        return grid

    def _late_grid(
        self, grid: Grid, advice: str, drop_leading_frame: bool = True, crop_trailing_ghost: bool = True
    ) -> Grid:
        decoder = self._decoder
        _require_window(grid, decoder.det_stages[-1], advice)
        frames, height, width = _upsampled(grid, decoder.upsamples[-1].stride, drop_leading_frame)
        frames -= crop_trailing_ghost * decoder.trailing_pad_latent_frames * decoder.temporal_compression_ratio
        _require_window((frames, height, width), decoder.diff_blocks, advice)
        return frames, height, width

    def _least_video(self) -> str:
        model, levels = self._model, layers_of(self._decoder).levels
        height, width = (
            max(math.ceil(level.window[axis] / level.scale[axis]) for level in levels) * model.spatial_compression_ratio
            for axis in (0, 1)
        )
        ratio, window = model.temporal_compression_ratio, self._decoder.diff_blocks[0].attn.kernel_size[0]
        frames = math.ceil((window - 1) / ratio) * ratio + 1
        return f"Make the video at least {width} x {height} with {frames} frames, or use the convolutional decoder."


def _upsampled(grid: Grid, stride: Grid, drop_leading_frame: bool) -> Grid:
    frames, height, width = (length * step for length, step in zip(grid, stride, strict=True))
    return frames - (stride[0] == 2 and drop_leading_frame), height, width


def _require_window(grid: Grid, blocks: Any, advice: str) -> None:
    window = blocks[0].attn.kernel_size
    if any(length < least for length, least in zip(grid, window, strict=True)):
        raise ValueError(f"The diffusion decoder's window of {window} does not fit a grid of {tuple(grid)}. {advice}")
