"""The plan of MiniMax H3's video VAE, which always works in tiles that are independent until it blends them.

Its own `decode` and `encode` run twice in the caller: to find the tiles, and to blend them. Where the values do not
matter, they run on an empty batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch import nn

from ....models.decode.driver import Tile
from ....parallel.decode.layers import Layers, Level
from ...vae_plan import Coder, Decoder, VaePlan, is_class, with_stand_ins

if TYPE_CHECKING:  # older ComfyUI lacks it
    from comfy.ldm.minimax.vae import MiniMaxH3VideoVAE as VideoVAE
else:
    VideoVAE = nn.Module


def plan(model: nn.Module) -> VaePlan | None:
    if not is_class(model, "comfy.ldm.minimax", "MiniMaxH3VideoVAE"):
        return None
    if not hasattr(model, "encoder") or not hasattr(model, "decoder"):  # newer ComfyUI loads files with one half
        return None
    return VaePlan(H3Decoder(model), H3Encoder(model), tiles_itself=True)


class H3Decoder(Decoder[VideoVAE]):
    modules, method, blends = ("post_quant_conv", "decoder"), "_decode_pixels", True

    def read_layers(self) -> Layers:
        """Each latent cell is a token, and attends to its whole tile."""
        flops = 2 * sum(weight.numel() for weight in self.model.decoder.parameters()) / self.model.vae_ratio_t
        return Layers((3, 4), (Level(flops=flops),), {}, {}, (), is_divisible=False)

    def output_shape(self, shape: torch.Size) -> tuple[int, ...]:
        return self.model.decode_output_shape(shape)

    def tiles(self, volume: torch.Tensor, device: torch.device) -> list[Tile]:
        tiles: list[Tile] = []
        model = self.model

        def note(latents: torch.Tensor) -> torch.Tensor:
            """Newer ComfyUI joins as many tiles as fit in free memory. Apart, they give the same bits on every run."""
            *_, length, height, width = latents.shape
            frames = length * model.vae_ratio_t
            tiles.extend(Tile((height, width), frames, latent) for latent in latents.split(1))
            return latents.new_empty(
                0, model.decoder.out_channels, frames, height * model.vae_ratio, width * model.vae_ratio
            )

        self._decode(volume, note, torch.empty(0, *self.output_shape(volume.shape)[1:]))
        return tiles

    def join(self, volume: torch.Tensor, outputs: Iterator[torch.Tensor], buffer: torch.Tensor | None) -> torch.Tensor:
        return self._decode(volume, lambda latents: _batch_of(outputs, len(latents)), buffer)

    def _decode(
        self, volume: torch.Tensor, decode_tile: Callable[[torch.Tensor], torch.Tensor], buffer: torch.Tensor | None
    ) -> torch.Tensor:
        return with_stand_ins(self.model, _decode_pixels=decode_tile).decode(volume.cpu(), output_buffer=buffer)


class H3Encoder(Coder[VideoVAE]):
    modules, method = ("encoder", "quant_conv"), "_encode_moments"

    def read_layers(self) -> Layers:
        """Its norms span a tile."""
        return replace(Layers.of([self.model.encoder], (3, 4), (), shrinks=True), is_divisible=False)

    def tiles(self, volume: torch.Tensor, device: torch.device) -> list[Tile]:
        tiles: list[Tile] = []
        model = self.model

        def note(pixels: torch.Tensor) -> torch.Tensor:
            *_, frames, height, width = pixels.shape
            size = height // model.vae_ratio, width // model.vae_ratio
            tiles.extend(Tile(size, frames, sample) for sample in pixels.split(1))
            return pixels.new_empty(0, model.quant_conv.out_channels, -(-frames // model.vae_ratio_t), *size)

        with_stand_ins(model, _encode_moments=note).encode(volume.cpu())
        return tiles

    def join(self, volume: torch.Tensor, outputs: Iterator[torch.Tensor], buffer: torch.Tensor | None) -> torch.Tensor:
        model = with_stand_ins(self.model, _encode_moments=lambda _: _batch_of(outputs, len(volume)))
        return model.encode(volume[:0].cpu())


def _batch_of(outputs: Iterator[torch.Tensor], count: int) -> torch.Tensor:
    return next(outputs) if count == 1 else torch.cat(list(islice(outputs, count)))
