"""Where diffusers' LTX decoders look sideways, and the kernel with which the diffusion decoder does it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch

from ...parallel.decode.layers import Layers

_KNOWN = {
    "PerChannelRMSNorm",
    "PixArtAlphaCombinedTimestepSizeEmbeddings",
    "TimestepEmbedding",
    "Timesteps",
    *(
        family + name
        for family in ("LTXVideo", "LTX2Video")
        for name in ("CausalConv3d", "Decoder3d", "MidBlock3d", "ResnetBlock3d", "UpBlock3d", "Upsampler3d")
    ),
    *(
        "LTX2VideoVae" + name
        for name in (
            "DiffusionNABlock",
            "NABlock",
            "NeighborhoodAttention",
            "PixelShuffleUpsampler",
            "RotaryPosEmbed3D",
            "SwiGLU",
        )
    ),
}


def is_diffusion(decoder: Any) -> bool:
    return hasattr(decoder, "diff_blocks")


def layers_of(decoder: Any, stages: slice = slice(None)) -> Layers:
    """All of a decoder, or some of the diffusion decoder's five `stages`."""
    if not is_diffusion(decoder):
        return Layers.of([decoder], (3, 4), _KNOWN)
    every: list[Sequence[Any]] = [*zip(decoder.det_stages, decoder.upsamples, strict=True), [decoder.diff_blocks]]
    return Layers.of(list(chain.from_iterable(every[stages])), (2, 3), _KNOWN)


def use_neighbourhood_kernel(model: Any) -> None:
    """Give a diffusion decoder an attention that needs no mask. diffusers' own grows with the video's square."""
    for module in model.modules():
        if hasattr(module, "project_qkv"):
            module.set_processor(_NeighbourhoodProcessor())


class _NeighbourhoodProcessor:
    def __init__(self) -> None:
        from comfy_kitchen import na3d  # slow to import, and of no use to a convolutional decoder

        self._na3d = na3d

    def __call__(self, attention: Any, volume: torch.Tensor, block_mask: None = None) -> torch.Tensor:
        # [B, T, H, W, heads, dim]; the query is already scaled.
        query, key, value = (tensor.contiguous() for tensor in attention.project_qkv(volume))
        mixed = self._na3d(query, key, value, list(attention.kernel_size), None, 1.0)
        del query, key, value
        return attention.to_out[0](mixed.flatten(-2))
