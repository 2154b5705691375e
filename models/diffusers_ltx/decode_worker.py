"""A diffusers LTX decoder on a worker."""

from __future__ import annotations

import math
from typing import Any

import diffusers
import torch

from ...parallel.decode.halo import DoesNotFit, HaloExchange
from ...parallel.decode.schedule import Extent, Footprint, Schedule, worth_gathering
from ...parallel.decode.workspace import shrunk
from ...parallel.packet import to_device
from ...workers.worker.context import WorkerContext
from ..decode.driver import Shard, serve_tiles, taking_part
from ..decode.runner import DecoderRunner
from ..decode.tiles import report_no_room
from .folder import load_mapped
from .vae import layers_of, use_neighbourhood_kernel

CLASSES = ("AutoencoderKLLTXVideo", "AutoencoderKLLTX2Video", "LTX2VideoDiffusionDecoderModel")
# A tiled diffusion decode runs the early stages on the whole volume, and the late ones on each tile.
EARLY, LATE = slice(0, 3), slice(3, 5)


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

    def decode(
        self,
        ctx: WorkerContext,
        plan: dict[str, Any],
        weights: dict[str, torch.Tensor] | None,
        whole: dict[str, Any] | None,
    ) -> None:
        """`whole` has the `latent` of a tiled diffusion decode, and the `shape` of what its early stages return."""
        if weights is not None and weights is not self._sent_weights:
            with self.weights.editing():
                self.decoder.load_state_dict(weights, assign=True)
            self._sent_weights = weights
        if narrowed := taking_part(ctx, plan):
            self._decode(narrowed, plan, whole)

    def _decode(self, ctx: WorkerContext, plan: dict[str, Any], whole: dict[str, Any] | None) -> None:
        decoder = self.decoder
        self.arrive(ctx, plan["working_bytes"])
        if whole is None:
            serve_tiles(ctx, layers_of(decoder), plan, lambda shard: self._forward(ctx, shard))
            return
        try:
            features = self._early_stages(ctx, **whole)
        except DoesNotFit:
            report_no_room(ctx)
            return
        serve_tiles(ctx, layers_of(decoder, LATE), plan, lambda shard: self._late_stages(features, shard))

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
        # serve_pieces answers this draw with the caller's noise.
        noise = torch.randn(batch, self.decoder.out_channels, length, height * patch, width * patch)
        with shrunk(shard.shares.load):
            return self.decoder.denoise(context, noise, shard.options["steps"])
