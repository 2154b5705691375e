"""Where ComfyUI's LTX decoders look sideways, and how one runs on a share of the picture."""

from __future__ import annotations

import inspect
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from ...parallel.decode.layers import Layers
from ...parallel.decode.workspace import halvings_for
from ...parallel.hooks import replaced
from ..decode.driver import Shard

_CONVOLUTIONAL = {
    "CausalConv3d",
    "Decoder",
    "DepthToSpaceUpsample",
    "PixArtAlphaCombinedTimestepSizeEmbeddings",
    "PixelNorm",
    "ResnetBlock3D",
    "TimestepEmbedding",
    "Timesteps",
    "UNetMidBlock3D",
}
_DIFFUSION = {"DiffusionNABlock", "LinearPixelShuffleUpsample", "NABlock", "NeighborhoodAttention3D", "SwiGLU"}


def is_diffusion(decoder: Any) -> bool:
    return hasattr(decoder, "diff_blocks")


def layers_of(decoder: Any) -> Layers:
    if is_diffusion(decoder):
        stages = chain.from_iterable(zip(decoder.det_stages, decoder.upsamples, strict=True))
        return Layers.of([*stages, decoder.diff_blocks], (2, 3), _DIFFUSION)
    layers = Layers.of([decoder], (3, 4), _CONVOLUTIONAL)
    run_up = getattr(decoder, "run_up", None)
    names = list(inspect.signature(run_up).parameters) if run_up else []
    if names[:1] + names[-1:] != ["idx", "max_chunk_size"]:
        return replace(layers, unknown=(*layers.unknown, "changed run_up"))
    return layers


def decode_share(decoder: Any, layers: Layers, shard: Shard, options: dict[str, Any], chunk_bytes: int) -> torch.Tensor:
    """Run the convolutional decoder on one share. `chunk_bytes` must be the same on all ranks.

    After each block, this decoder cuts its activations along time into chunks of so many bytes. Shares differ in
    size, but ranks must cut at the same frames to exchange the same borders. So each gets the same bytes per position.
    """
    shares, run_up = shard.shares, decoder.run_up
    levels = [layers.level_of(block) for block in decoder.up_blocks] + [-1]
    for_all = (chunk_bytes >> halvings_for(1 / shares.count)) * shares.count
    sizes = [max(1, for_all // shares.whole(level).area) * shares.held(shard.index, level).area for level in levels]

    def run_up_in_step(index: int, *arguments: Any) -> Any:
        return run_up(index, *arguments[:-1], sizes[index])

    assert shard.volume is not None
    held = shares.held(shard.index, -1).scaled(decoder.patch_size, decoder.patch_size)
    shape = (*decoder.decode_output_shape(shard.volume.shape)[:3], *held.shape)
    with replaced(decoder, "run_up", run_up_in_step):
        return decoder(
            shard.volume, **options, output_buffer=torch.empty(shape, dtype=shard.volume.dtype, device="cpu")
        )
