"""ComfyUI's video decoders on a worker: where they look sideways, and how one runs on a share of the picture.

ComfyUI can be imported only once `installation.enter` has run, so nothing here imports it at the top.
"""

from __future__ import annotations

import inspect
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch

from ...models.decode.runner import DecoderRunner, DecodeShard, RankPlan, Shard
from ...parallel.decode.layers import Layers
from ...parallel.decode.workspace import halvings_for, shrunk
from ...parallel.hooks import replaced
from ...parallel.packet import to_device
from ...workers.worker.context import WorkerContext
from ..families.wan.vae import WanDecoder, is_wan
from ..shared import installation

if TYPE_CHECKING:
    from ..shared.loaders import Origin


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


def decoder_of(model: Any) -> Any:
    """The part of a VAE that runs on the workers, or None if they cannot run it."""
    if is_wan(model):
        return WanDecoder(model)
    is_ltx = type(model).__module__.startswith("comfy.ldm.lightricks.")
    return model.decoder if is_ltx and type(model).__name__ in ("VideoVAE", "CausalDiffusionVAE") else None


def layers_of(decoder: Any) -> Layers:
    if isinstance(decoder, WanDecoder):
        return decoder.layers()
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
    """Run LTX's convolutional decoder on one share. `chunk_bytes` must be the same on all ranks.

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


class Decoder(DecoderRunner):
    @classmethod
    def import_libraries(cls, ctx: WorkerContext, source: Origin) -> None:
        installation.enter(ctx, source["comfyui"])

    def __init__(self, ctx: WorkerContext, origin: Origin) -> None:
        from ..shared.loaders import load, mapping_vae

        with mapping_vae(origin["dtype"]):
            self.hold(ctx, decoder_of(load(ctx, origin).model), origin["dtype"])

    def prepare(self, ctx: WorkerContext, plan: RankPlan, arguments: dict[str, Any]) -> tuple[Layers, DecodeShard]:
        decoder, layers = self.decoder, layers_of(self.decoder)
        in_chunks = plan["shared"] and hasattr(decoder, "run_up")
        chunk_bytes = self._chunk_bytes(ctx) if in_chunks else 0

        def decode_shard(shard: Shard) -> torch.Tensor:
            options = to_device(shard.options, ctx.device)
            if in_chunks:
                return decode_share(decoder, layers, shard, options, chunk_bytes)
            with shrunk(shard.shares.load, (inspect.getmodule(decoder), "MLP_TOKEN_CHUNK")):
                return decoder(shard.volume, **options)

        return layers, decode_shard

    def _chunk_bytes(self, ctx: WorkerContext) -> int:
        """ComfyUI's choice for the smallest of the workers' devices."""
        from comfy.ldm.lightricks.vae.causal_video_autoencoder import get_max_chunk_size

        return int(min(size for (size,) in ctx.group.share_numbers(get_max_chunk_size(ctx.device))))
