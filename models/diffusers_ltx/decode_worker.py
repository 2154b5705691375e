"""A diffusers LTX decoder on a worker."""

from __future__ import annotations

import math
from typing import Any

import diffusers
import torch

from ...parallel.decode.halo import Borders, DoesNotFit
from ...parallel.decode.schedule import Extent, Footprint, Schedule, worth_gathering
from ...parallel.decode.workspace import shrunk
from ...parallel.packet import to_device
from ...workers.worker.context import Job
from ..decode.driver import Part, serve_pieces, taking_part
from ..decode.runner import DecoderResident
from ..decode.tiles import report_no_room
from .folder import load_mapped
from .vae import layers_of, use_neighbourhood_kernel

CLASSES = ("AutoencoderKLLTXVideo", "AutoencoderKLLTX2Video", "LTX2VideoDiffusionDecoderModel")
# A tiled diffusion decode runs the early stages on the whole volume, and the late ones on each tile.
EARLY, LATE = slice(0, 3), slice(3, 5)


class Decoder(DecoderResident):
    """`source` has the model's `class` and `dtype`, and its `folder`, or else its `config` with weights to follow."""

    def __init__(self, job: Job, source: dict[str, Any]) -> None:
        if source["class"] not in CLASSES:
            raise ValueError(f"{source['class']} is not an LTX decoder.")
        if source["folder"] is None:
            with torch.device("meta"):
                model = getattr(diffusers, source["class"]).from_config(source["config"])
        else:
            model = load_mapped(job.locate(source["folder"]))
        use_neighbourhood_kernel(model)
        self.hold(job, model.decoder, source["dtype"])
        self._sent_weights: dict[str, torch.Tensor] | None = None

    def decode(
        self, job: Job, plan: dict[str, Any], weights: dict[str, torch.Tensor] | None, whole: dict[str, Any] | None
    ) -> None:
        """`whole` has the `latent` of a tiled diffusion decode, and the `shape` of what its early stages return."""
        if weights is not None and weights is not self._sent_weights:
            with self.weights.editing():
                self.decoder.load_state_dict(weights, assign=True)
            self._sent_weights = weights
        if team_job := taking_part(job, plan):
            self._decode(team_job, plan, whole)

    def _decode(self, job: Job, plan: dict[str, Any], whole: dict[str, Any] | None) -> None:
        decoder = self.decoder
        self.arrive(job, plan["working_bytes"])
        if whole is None:
            serve_pieces(job, layers_of(decoder), plan, lambda part: self._forward(job, part))
            return
        try:
            features = self._early_stages(job, **whole)
        except DoesNotFit:
            report_no_room(job)
            return
        serve_pieces(job, layers_of(decoder, LATE), plan, lambda part: self._late_stages(features, part))

    def _forward(self, job: Job, part: Part) -> torch.Tensor:
        options = to_device(part.options, job.device)
        with shrunk(part.shares.load):
            return self.decoder(part.volume, *options["args"], **options["kwargs"])

    def _early_stages(self, job: Job, latent: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """[B, T, C, H, W] on every rank. All share the work if the link allows, or it would be a serial part."""
        layers = layers_of(self.decoder, EARLY)
        extent = Extent((latent.shape[3], latent.shape[4]), shape[0] * shape[1])
        schedule = Schedule.shared(layers, [extent], layers.most_sharers(job.group.size))
        footprint = Footprint(0, math.prod(shape) // extent.cells, latent.element_size())
        (shares,) = schedule.shares
        borders = Borders(job.group, job.checkpoint, layers, shares)

        def stages(volume: torch.Tensor) -> torch.Tensor:
            return self.decoder.forward_stages_1_to_3(volume.to(job.device)).movedim(-1, 2)

        if shares.count == 1 or (
            job.layout == "auto" and not worth_gathering(layers, schedule, footprint, job.machine)
        ):
            return borders.repeat(lambda: stages(latent))
        share = borders.run(lambda: stages(shares.held_part(job.group.rank, latent)))
        return borders.gather(share, shape, latent.dtype)

    def _late_stages(self, features: torch.Tensor, part: Part) -> torch.Tensor:
        frames, rows, cols = part.options["box"]
        tile = part.shares.held_part(part.index, features[:, frames, :, rows, cols])
        context = self.decoder.forward_stage_4(tile.movedim(2, -1).contiguous(), **part.options["stage_4"])
        batch, length, height, width, _ = context.shape
        patch = self.decoder.patch_size
        # serve_pieces answers this draw with the caller's noise.
        noise = torch.randn(batch, self.decoder.out_channels, length, height * patch, width * patch)
        with shrunk(part.shares.load):
            return self.decoder.denoise(context, noise, part.options["steps"])
