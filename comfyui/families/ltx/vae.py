"""The plans of LTX's video VAEs: with a convolutional decoder, or with a diffusion decoder."""

from __future__ import annotations

import inspect
from dataclasses import replace
from itertools import chain

import comfy.model_management as mm
import torch
from comfy.ldm.lightricks.vae import causal_video_autoencoder as stock
from torch import nn

from ....models.decode.driver import Tile
from ....models.decode.runner import Shard
from ....parallel.decode.layers import Layers
from ....parallel.decode.workspace import halvings_for, shrunk
from ....parallel.hooks import replaced
from ...vae_plan import Coder, VaePlan, is_class, with_stand_ins

_PACKAGE = "comfy.ldm.lightricks"
_CONVOLUTIONAL = {"CausalConv3d", "Decoder", "DepthToSpaceUpsample", "PixelNorm", "ResnetBlock3D", "UNetMidBlock3D"}
_TIMESTEP = {"PixArtAlphaCombinedTimestepSizeEmbeddings", "TimestepEmbedding", "Timesteps"}
_DIFFUSION = {"DiffusionNABlock", "LinearPixelShuffleUpsample", "NABlock", "NeighborhoodAttention3D", "SwiGLU"}
_INNER_NOISE = "This VAE (LTX-Video 0.9.1) draws noise inside its layers, in an order that depends on the GPU's memory."


def plan(model: nn.Module) -> VaePlan | None:
    if is_class(model, _PACKAGE, "CausalDiffusionVAE"):
        return VaePlan(DiffusionDecoder(model))
    if not is_class(model, _PACKAGE, "VideoVAE"):
        return None
    is_noisy = any(getattr(block, "inject_noise", False) for block in model.modules())
    return VaePlan(ConvolutionalDecoder(model), stays_because=_INNER_NOISE if is_noisy else "")


class ConvolutionalDecoder(Coder[stock.VideoVAE]):
    """The model's `decode` runs in the caller up to its decoder, so LTX-Video's noise is from the global generator."""

    modules = ("decoder",)

    def layers(self) -> Layers:
        decoder = self.model.decoder
        layers = Layers.of([decoder], (3, 4), _CONVOLUTIONAL | _TIMESTEP)
        names = list(inspect.signature(decoder.run_up).parameters) if hasattr(decoder, "run_up") else []
        if names[:1] + names[-1:] != ["idx", "max_chunk_size"]:
            return replace(layers, unknown=(*layers.unknown, "changed run_up"))
        return layers

    def tiles(self, volume: torch.Tensor, device: torch.device) -> list[Tile]:
        def tile_of(latent: torch.Tensor, output_buffer: None = None, **settings: object) -> Tile:
            options = {"settings": settings, "chunk_bytes": stock.get_max_chunk_size(device)}
            frames = self.model.decode_output_shape(latent.shape)[2]
            return Tile((latent.shape[3], latent.shape[4]), frames, latent.cpu(), options=options)

        model = with_stand_ins(self.model, decoder=tile_of)
        return [model.decode(sample) for sample in volume.to(device).split(1)]

    def run(self, shard: Shard) -> torch.Tensor:
        """After each block, this decoder cuts its activations along time into chunks of so many bytes.

        Shares differ in size, but ranks must cut at the same frames to exchange the same halos. So each gets the same
        bytes per position.
        """
        decoder, shares, chunk_bytes = self.model.decoder, shard.shares, shard.options["chunk_bytes"]
        assert shard.volume is not None
        held = shares.held(shard.index, -1).scaled(decoder.patch_size, decoder.patch_size)
        frames = torch.empty(
            (*decoder.decode_output_shape(shard.volume.shape)[:3], *held.shape), dtype=shard.volume.dtype, device="cpu"
        )
        if shares.count == 1:
            with replaced(stock, "get_max_chunk_size", lambda _: chunk_bytes):
                return decoder(shard.volume, **shard.options["settings"], output_buffer=frames)
        levels, run_up = [*map(self.layers().level_of, decoder.up_blocks), -1], decoder.run_up
        for_all = (chunk_bytes >> halvings_for(1 / shares.count)) * shares.count
        sizes = [max(1, for_all // shares.whole(level).area) * shares.held(shard.index, level).area for level in levels]
        with replaced(decoder, "run_up", lambda index, *rest: run_up(index, *rest[:-1], sizes[index])):
            return decoder(shard.volume, **shard.options["settings"], output_buffer=frames)


class DiffusionDecoder(Coder[stock.VideoVAE]):
    """The model's `decode` runs in the caller up to its decoder, and seeds the generator for the whole batch."""

    modules = ("decoder",)

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._drawn: dict[object, torch.Tensor] = {}

    def layers(self) -> Layers:
        decoder = self.model.decoder
        stages = chain.from_iterable(zip(decoder.det_stages, decoder.upsamples, strict=True))
        return Layers.of([*stages, decoder.diff_blocks], (2, 3), _DIFFUSION)

    def tiles(self, volume: torch.Tensor, device: torch.device) -> list[Tile]:
        decoder = self.model.decoder

        def tile_of(latent: torch.Tensor, generator: torch.Generator, **settings: object) -> Tile:
            batch, _, length, height, width = latent.shape
            frames, scale = decoder.temporal_upscale * (length - 1) + 1, decoder.spatial_upscale
            noise = self._draw((batch, decoder.out_channels, frames, height * scale, width * scale), latent, generator)
            return Tile((height, width), batch * frames, latent.cpu(), [noise], settings)

        return [with_stand_ins(self.model, decoder=tile_of).decode(volume.to(device))]

    def run(self, shard: Shard) -> torch.Tensor:
        decoder = self.model.decoder
        with shrunk(shard.shares.load, (inspect.getmodule(decoder), "MLP_TOKEN_CHUNK")):
            return decoder(shard.volume, **shard.options)

    def _draw(self, shape: tuple[int, ...], latent: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """Every tile starts from the same seed, so tiles of one shape have the same noise."""
        key = shape, generator.get_state().numpy().tobytes()
        if (noise := self._drawn.get(key)) is None:
            if not latent.is_cpu:
                mm.free_memory(torch.Size(shape).numel() * latent.element_size(), latent.device)
            noise = torch.randn(shape, dtype=latent.dtype, device=latent.device, generator=generator).cpu()
            self._drawn[key] = noise
            mm.soft_empty_cache()
        return noise
