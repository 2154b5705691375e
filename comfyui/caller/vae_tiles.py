"""The tiles of a stock decode, found by running ComfyUI's own code around stand-ins. Runs in ComfyUI's process."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import comfy.model_management as mm
import comfy.model_patcher
import comfy.sd
import torch

from ...models.decode.driver import Tile
from ..families.wan.vae import is_wan
from ..worker.decoder import is_diffusion

_CPU = torch.device("cpu")
Tiled = Callable[[Any], torch.Tensor]  # runs one tiled decode with the stock VAE that it is given


def tiles_for(vae: Any, latents: list[torch.Tensor], options: dict[str, Any]) -> list[Tile]:
    """One tile for each `first_stage_model.decode(latent, **options)`.

    That method runs here up to its decoder, on the device where it always would. So it draws LTX-Video's noise from
    the global generator, and seeds the diffusion decoder's generator, just as without the launcher.
    """
    tiles: list[Tile] = []
    drawn: dict[Any, torch.Tensor] = {}
    decoder = vae.first_stage_model.decoder

    def note(latent: torch.Tensor, generator: Any = None, output_buffer: None = None, **settings: Any) -> None:
        batch, _, length, height, width = latent.shape
        frames, noise = vae.upscale_ratio[0](length), []
        if is_diffusion(decoder):
            scale = decoder.spatial_upscale
            shape = batch, decoder.out_channels, frames, height * scale, width * scale
            # Every tile starts from the same seed, so tiles of one shape have the same noise.
            key = shape, len(tiles) if generator is None else generator.get_state().numpy().tobytes()
            if key not in drawn:
                drawn[key] = _draw(shape, latent, generator)
            noise = [drawn[key]]
        tiles.append(Tile((height, width), batch * frames, latent.cpu(), noise, settings))

    model = copy.copy(vae.first_stage_model)
    vars(model)["decode" if is_wan(model) else "decoder"] = note
    with mm.cuda_device_context(vae.device):
        for latent in latents:
            model.decode(latent.to(device=vae.device, dtype=vae.vae_dtype), **options)
        if drawn:
            mm.soft_empty_cache()
    return tiles


def tiles_of(vae: Any, tiled: Tiled) -> list[torch.Tensor]:
    """The latent tiles that `tiled` decodes, in order."""
    tiles = []

    def note(tile: torch.Tensor) -> torch.Tensor:
        tiles.append(tile)
        return tile[:, :1].cpu()

    # Where tiles lie does not depend on the scale of their output. At scale 1, the blending costs next to nothing.
    scout = _hollow(vae, note)
    scout.upscale_ratio, scout.upscale_index_formula, scout.output_channels = 1, None, 1
    tiled(scout)
    return tiles


def blend(vae: Any, tiled: Tiled, decode_tile: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Stock's result for `tiled`, with `decode_tile` in the decoder's place."""
    return tiled(_hollow(vae, decode_tile))


def _draw(shape: tuple[int, ...], latent: torch.Tensor, generator: Any) -> torch.Tensor:
    if latent.device.type != "cpu":
        mm.free_memory(torch.Size(shape).numel() * latent.element_size(), latent.device)
    return torch.randn(shape, dtype=latent.dtype, device=latent.device, generator=generator).cpu()


def _hollow(vae: Any, decode: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A stock VAE like `vae` that loads nothing and stays off the GPU."""
    hollow = object.__new__(comfy.sd.VAE)
    vars(hollow).update(vars(vae), first_stage_model=SimpleNamespace(decode=decode), patcher=_no_weights())
    hollow.device, hollow.memory_used_decode = _CPU, lambda *_: 1
    return hollow


@functools.cache
def _no_weights() -> Any:
    return comfy.model_patcher.ModelPatcher(torch.nn.Module(), load_device=_CPU, offload_device=_CPU)
