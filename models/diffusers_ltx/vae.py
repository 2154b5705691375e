"""diffusers' LTX decoders on a worker: where they look sideways, and how one runs on a share of the picture."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import diffusers
import torch

from ...parallel.decode.halo import HaloExchange
from ...parallel.decode.layers import Layers
from ...parallel.decode.schedule import Extent, Footprint, Schedule, worth_gathering
from ...parallel.decode.workspace import shrunk
from ...parallel.packet import to_device
from ...workers.worker.context import WorkerContext
from ..decode.runner import DecoderRunner, DecodeShard, RankPlan, Shard
from .folder import load_mapped

CLASSES = ("AutoencoderKLLTXVideo", "AutoencoderKLLTX2Video", "LTX2VideoDiffusionDecoderModel")
# A tiled diffusion decode runs the early stages on the whole volume, and the late ones on each tile.
EARLY, LATE = slice(0, 3), slice(3, 5)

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


class Decoder(DecoderRunner):
    """`source` has the model's `class` and `dtype`, and its `folder`, or else its `config` with weights to follow."""

    def __init__(self, ctx: WorkerContext, source: dict[str, Any]) -> None:
        if source["class"] not in CLASSES:
            raise ValueError(f"{source['class']} is not an LTX decoder.")
        if source["folder"] is None:
            with torch.device("meta"):
                model = getattr(diffusers, source["class"]).from_config(source["config"])
        else:
            model = load_mapped(ctx.locate(source["folder"]))
        use_neighbourhood_kernel(model)
        self.hold(ctx, model.decoder, source["dtype"])
        self._sent_weights: dict[str, torch.Tensor] | None = None

    def decode(self, ctx: WorkerContext, plan: RankPlan, **arguments: Any) -> None:
        weights = arguments["weights"]
        if weights is not None and weights is not self._sent_weights:
            with self.weights.editing():
                self.decoder.load_state_dict(weights, assign=True)
            self._sent_weights = weights
        super().decode(ctx, plan, **arguments)

    def prepare(self, ctx: WorkerContext, plan: RankPlan, arguments: dict[str, Any]) -> tuple[Layers, DecodeShard]:
        """A tiled diffusion decode has `whole`: its `latent`, and the `shape` of what the early stages return."""
        if arguments["whole"] is None:
            return layers_of(self.decoder), partial(self._forward, ctx)
        return layers_of(self.decoder, LATE), partial(self._late_stages, self._early_stages(ctx, **arguments["whole"]))

    def _forward(self, ctx: WorkerContext, shard: Shard) -> torch.Tensor:
        options = to_device(shard.options, ctx.device)
        with shrunk(shard.shares.load):
            return self.decoder(shard.volume, *options["args"], **options["kwargs"])

    def _early_stages(self, ctx: WorkerContext, latent: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """[B, T, C, H, W] on every rank. All share the work if the link allows, or it would be a serial part."""
        layers = layers_of(self.decoder, EARLY)
        extent = Extent((latent.shape[3], latent.shape[4]), shape[0] * shape[1])
        schedule = Schedule.shared(layers, [extent], layers.most_sharers(ctx.group.size))
        footprint = Footprint(0, math.prod(shape) // extent.cells, latent.element_size())
        (shares,) = schedule.shares
        halos = HaloExchange(ctx.group, ctx.check_cancelled, layers, shares)

        def stages(volume: torch.Tensor) -> torch.Tensor:
            return self.decoder.forward_stages_1_to_3(volume.to(ctx.device)).movedim(-1, 2)

        if shares.count == 1 or (
            ctx.layout == "auto" and not worth_gathering(layers, schedule, footprint, ctx.topology)
        ):
            return halos.repeat(lambda: stages(latent))
        share = halos.run(lambda: stages(shares.held_part(ctx.group.rank, latent)))
        return halos.gather(share, shape, latent.dtype)

    def _late_stages(self, features: torch.Tensor, shard: Shard) -> torch.Tensor:
        frames, rows, cols = shard.options["box"]
        tile = shard.shares.held_part(shard.index, features[:, frames, :, rows, cols])
        context = self.decoder.forward_stage_4(tile.movedim(2, -1).contiguous(), **shard.options["stage_4"])
        batch, length, height, width, _ = context.shape
        patch = self.decoder.patch_size
        # The runner answers this draw with the caller's noise.
        noise = torch.randn(batch, self.decoder.out_channels, length, height * patch, width * patch)
        with shrunk(shard.shares.load):
            return self.decoder.denoise(context, noise, shard.options["steps"])
