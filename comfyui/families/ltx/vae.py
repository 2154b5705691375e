"""The plans of LTX's video VAEs: with a convolutional decoder, or with a diffusion decoder."""

from __future__ import annotations

import inspect
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain
from weakref import WeakValueDictionary

import comfy.model_management as mm
import torch
from comfy.ldm.lightricks.vae import causal_video_autoencoder as stock
from torch import nn

from ....models.decode.driver import Tile
from ....models.decode.runner import IN_PLACE, Shard
from ....parallel.decode.layers import Layers
from ....parallel.decode.workspace import halvings_for, shrunk
from ....parallel.hooks import replaced
from ...vae_plan import Coder, Decoder, VaePlan, is_class, with_stand_ins

_PACKAGE = "comfy.ldm.lightricks"
_CELL = 32  # pixels along a latent cell
_CONVOLUTIONAL = {"CausalConv3d", "Decoder", "DepthToSpaceUpsample", "PixelNorm", "ResnetBlock3D", "UNetMidBlock3D"}
_ENCODER = {"Encoder", "SpaceToDepthDownsample"}
_TIMESTEP = {"PixArtAlphaCombinedTimestepSizeEmbeddings", "TimestepEmbedding", "Timesteps"}
_DIFFUSION = {"DiffusionNABlock", "LinearPixelShuffleUpsample", "NABlock", "NeighborhoodAttention3D", "SwiGLU"}
_INNER_NOISE = "This VAE (LTX-Video 0.9.1) draws noise inside its layers, in an order that depends on the GPU's memory."


def plan(model: nn.Module) -> VaePlan | None:
    if is_class(model, _PACKAGE, "CausalDiffusionVAE"):
        return VaePlan(DiffusionDecoder(model), Encoder(model))
    if not is_class(model, _PACKAGE, "VideoVAE"):
        return None
    is_noisy = any(getattr(block, "inject_noise", False) for block in model.modules())
    return VaePlan(ConvolutionalDecoder(model), Encoder(model), stays_because=_INNER_NOISE if is_noisy else "")


class ConvolutionalDecoder(Decoder[stock.VideoVAE]):
    """The model's `decode` runs in the caller up to its decoder, so LTX-Video's noise is from the global generator."""

    modules = ("decoder",)

    def read_layers(self) -> Layers:
        decoder = self.model.decoder
        layers = Layers.of([decoder], (3, 4), _CONVOLUTIONAL | _TIMESTEP)
        names = list(inspect.signature(decoder.run_up).parameters) if hasattr(decoder, "run_up") else []
        if names[:1] + names[-1:] != ["idx", "max_chunk_size"]:
            return replace(layers, unknown=(*layers.unknown, "changed run_up"))
        return layers

    def output_shape(self, shape: torch.Size) -> tuple[int, ...]:
        return self.model.decode_output_shape(shape)

    def tiles(self, volume: torch.Tensor, device: torch.device) -> list[Tile]:
        def tile_of(latent: torch.Tensor, output_buffer: None = None, **settings: object) -> Tile:
            options = {"settings": settings, "chunk_bytes": stock.get_max_chunk_size(device)}
            frames = self.output_shape(latent.shape)[2]
            return Tile((latent.shape[3], latent.shape[4]), frames, latent.cpu(), options=options)

        model = with_stand_ins(self.model, decoder=tile_of)
        return [model.decode(sample) for sample in volume.to(device).split(1)]

    def run(self, shard: Shard) -> torch.Tensor:
        """The decoder writes each chunk of frames into a buffer as it is done."""
        decoder, settings = self.model.decoder, shard.options["settings"]
        held, owned = shard.shares.held(shard.index, -1), shard.shares.owned(shard.index, -1)
        with self._in_chunks(shard):
            if shard.place is None:
                frames = torch.empty(
                    self.output_shape(shard.volume.shape)[:3]
                    + held.scaled(decoder.patch_size, decoder.patch_size).shape,
                    dtype=shard.volume.dtype,
                    device="cpu",
                )
                return decoder(shard.volume, **settings, output_buffer=frames)
            with decoder.conv_out.register_forward_hook(lambda _module, _inputs, chunk: owned.cut(chunk, held)):
                decoder(shard.volume, **settings, output_buffer=shard.place)
        return IN_PLACE

    def _in_chunks(self, shard: Shard) -> AbstractContextManager[None]:
        """After each block, this decoder cuts its activations along time into chunks of so many bytes.

        Shares differ in size, but ranks must cut at the same frames to exchange the same halos. So each gets the same
        bytes per position.
        """
        decoder, shares, chunk_bytes = self.model.decoder, shard.shares, shard.options["chunk_bytes"]
        if shares.count == 1:
            return replaced(stock, "get_max_chunk_size", lambda _: chunk_bytes)
        levels, run_up = [*map(self.layers.level_of, decoder.up_blocks), -1], decoder.run_up
        for_all = (chunk_bytes >> halvings_for(1 / shares.count)) * shares.count
        sizes = [_part_of(for_all, shard, level) for level in levels]
        return replaced(decoder, "run_up", lambda index, *rest: run_up(index, *rest[:-1], sizes[index]))


class DiffusionDecoder(Decoder[stock.VideoVAE]):
    """The model's `decode` runs in the caller up to its decoder, and seeds the generator for the whole batch."""

    modules = ("decoder",)

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._drawn: WeakValueDictionary[object, torch.Tensor] = WeakValueDictionary()

    def read_layers(self) -> Layers:
        decoder = self.model.decoder
        stages = chain.from_iterable(zip(decoder.det_stages, decoder.upsamples, strict=True))
        return Layers.of([*stages, decoder.diff_blocks], (2, 3), _DIFFUSION)

    def output_shape(self, shape: torch.Size) -> tuple[int, ...]:
        (batch, _, length, height, width), decoder = shape, self.model.decoder
        frames, scale = decoder.temporal_upscale * (length - 1) + 1, decoder.spatial_upscale
        return batch, decoder.out_channels, frames, height * scale, width * scale

    def tiles(self, volume: torch.Tensor, device: torch.device) -> list[Tile]:
        def tile_of(latent: torch.Tensor, generator: torch.Generator, **settings: object) -> Tile:
            shape = self.output_shape(latent.shape)
            noise = self._draw(shape, latent, generator)
            return Tile((latent.shape[3], latent.shape[4]), shape[0] * shape[2], latent.cpu(), [noise], settings)

        return [with_stand_ins(self.model, decoder=tile_of).decode(volume.to(device))]

    def run(self, shard: Shard) -> torch.Tensor:
        decoder = self.model.decoder
        with shrunk(shard.shares.load, (inspect.getmodule(decoder), "MLP_TOKEN_CHUNK")):
            return decoder(shard.volume, **shard.options)

    def _draw(self, shape: tuple[int, ...], latent: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """Every tile starts from the same seed, so tiles of one shape have the same noise."""
        key = shape, latent.dtype, latent.device, generator.get_state().numpy().tobytes()
        if (noise := self._drawn.get(key)) is None:
            if not latent.is_cpu:
                mm.free_memory(torch.Size(shape).numel() * latent.element_size(), latent.device)
            noise = torch.randn(shape, dtype=latent.dtype, device=latent.device, generator=generator).cpu()
            self._drawn[key] = noise
            mm.soft_empty_cache()
        return noise


class Encoder(Coder[stock.VideoVAE]):
    """It brings a few frames at a time to the device, as many as make a chunk of so many bytes."""

    modules, method = ("encoder", "per_channel_statistics"), "encode"

    def read_layers(self) -> Layers:
        return Layers.of([self.model.encoder], (3, 4), _CONVOLUTIONAL | _ENCODER, shrinks=True)

    def tiles(self, volume: torch.Tensor, device: torch.device) -> list[Tile]:
        (*_, frames, height, width), options = volume.shape, {"chunk_bytes": stock.get_max_chunk_size(device)}
        return [Tile((height // _CELL, width // _CELL), frames, sample, options=options) for sample in volume.split(1)]

    def run(self, shard: Shard) -> torch.Tensor:
        with replaced(stock, "get_max_chunk_size", lambda _: _part_of(shard.options["chunk_bytes"], shard, 0)):
            return self.model.encode(shard.on_host, device=shard.device)


def _part_of(chunk_bytes: int, shard: Shard, level: int) -> int:
    return max(1, chunk_bytes // shard.shares.whole(level).area) * shard.shares.held(shard.index, level).area
