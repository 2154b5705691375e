"""The VAE that the launcher returns: a stock VAE whose two ways to decode run on the workers.

All else is the loader's own, so encoding, the latent statistics and saving work as they do without the launcher.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management as mm
import comfy.sd
import comfy.utils
import torch

from ...models.decode.driver import Decode, decode, require_latent
from ...models.decode.fallback import OVERLAP, Tiling, decode_whole
from ...models.guard import Watch, replaced_methods
from ...parallel.decode.schedule import Footprint
from ...workers.caller.config import ParallelConfig
from ...workers.caller.model_handle import ModelHandle
from ..families.wan.vae import is_wan
from ..shared import installation
from ..worker.decoder import decoder_of, is_diffusion, layers_of
from . import vae_tiles
from .causes import STOCK_PACKAGES, in_changes
from .culprits import Cause
from .fallback import Fallback
from .sources import Source, find_source

logger = logging.getLogger("splitreel")

_RUNNER = "comfyui.worker.decoder:Decoder"
_TOO_LIGHT = {"AudioVAE": "an audio VAE", "TAEHV": "a tiny preview VAE"}


def launch_vae(vae: Any, parallel_config: ParallelConfig, fallback: Fallback | None = None) -> Any:
    """`vae` with its decoder on the workers wherever it can be. Nothing starts or loads before the first decode."""
    fallback = fallback or Fallback()
    vae.throw_exception_if_invalid()
    model = vae.first_stage_model
    kind = type(model).__name__
    if kind in _TOO_LIGHT:
        logger.info("Splitreel: the launcher's vae is %s, which stays in ComfyUI's process.", _TOO_LIGHT[kind])
        return vae
    if decoder_of(model) is None:
        fix = "Leave the launcher's vae input empty"
        return _unsplit(
            vae, [Cause(f"a {kind}, which is not an LTX or Wan video VAE", fix=fix, loader_of="vae")], fallback
        )
    if any(getattr(block, "inject_noise", False) for block in model.decoder.modules()):
        logger.warning(
            "Splitreel: this VAE (LTX-Video 0.9.1) draws noise inside its layers, in an order that depends on the "
            "GPU's memory. It decodes in ComfyUI's process, so that the video stays the same."
        )
        return vae
    if getattr(vae, "handles_tiling", False) or not hasattr(vae, "decode_tiled_3d"):
        raise installation.interface_changed("the VAE tiles in another way")
    # An earlier run's object patches may still be in the module. ComfyUI puts them in again at each load.
    vae.patcher.unpatch_model(unpatch_weights=False)
    source = getattr(vae, "source", None) if isinstance(vae, LaunchedVAE) else None
    source = source or find_source(vae.patcher, model, vae.vae_dtype, "vae", fallback.launcher_id)
    if isinstance(source, Cause):
        return _unsplit(vae, [source], fallback)
    if found := list(_own_changes(vae)):  # they are bound to `vae` itself, and would not follow into a copy
        return _unsplit(vae, found, fallback)
    launched: Any = object.__new__(LaunchedVAE)
    vars(launched).update(vars(vae))
    launched.source, launched.fallback, launched.loaded_dtype = source, fallback, vae.vae_dtype
    watched, path = (model, "") if is_wan(model) else (model.decoder, "decoder")
    launched.watch = Watch(watched, path, STOCK_PACKAGES)
    launched.handle = ModelHandle(parallel_config, _RUNNER, source.origin | {"dtype": vae.vae_dtype}, vae.model_size())
    if fallback.mode == "error":
        launched.runs_split()
    return launched


def _unsplit(vae: Any, found: list[Cause], fallback: Fallback) -> Any:
    """`vae` as it is, but for a notice each time that it decodes: the launcher itself does not run once cached."""
    fallback.stop_if_asked("Decoding", found)

    def announce(decode: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        fallback.report("Decoding", found)
        return decode(*args, **kwargs)

    twin = copy.copy(vae)
    twin.decode, twin.decode_tiled = partial(announce, twin.decode), partial(announce, twin.decode_tiled)
    return twin


def _own_changes(vae: Any) -> Iterator[Cause]:
    if type(vae) not in (comfy.sd.VAE, LaunchedVAE):
        yield Cause(f"the class {type(vae).__name__}", type(vae))
    yield from in_changes(change for change in replaced_methods(vae, "vae") if ".decode" in change.path)


def _unknown_object_patches(patcher: Any) -> dict[str, Any]:
    """Leaves out KJNodes' Patch Triton VAE, which fuses a norm with its activation. Workers compute the two apart."""
    patches = patcher.object_patches
    fused = [name for name, patch in patches.items() if type(patch).__name__ == "FusedPixelNorm"]
    owners = {name.rpartition(".")[0] for name in fused if patches[name].silu}
    activations = {f"{owner}.{name}" for owner in owners for name in ("non_linearity", "conv_act")}
    dropped = {name for name in activations if type(patches.get(name)) is torch.nn.Identity}
    return {name: patch for name, patch in patches.items() if name not in (*fused, *dropped)}


class LaunchedVAE(comfy.sd.VAE):
    handle: ModelHandle
    source: Source
    fallback: Fallback
    watch: Watch
    loaded_dtype: torch.dtype  # on the workers

    def runs_split(self) -> bool:
        """Whether the workers' decoder is still this one. A node after the launcher may have changed it."""
        model, patcher = self.first_stage_model, self.patcher
        found = [
            *_own_changes(self),
            *(Cause(f"a patch on {name}") for name in patcher.patches),
            *(Cause(f"a patch on {name}", patch) for name, patch in _unknown_object_patches(patcher).items()),
            *in_changes(change for change in replaced_methods(model, "model") if ".decode" in change.path),
            *in_changes(self.watch.changes(), patcher.object_patches_backup),
            *self.source.changed_weights(patcher, model),
            # What an LTX VAE does around its decoder, such as adding noise, it does in this process.
            *self.source.changed_settings(patcher, "" if is_wan(model) else "decoder."),
        ]
        if found:
            self.fallback.report("Decoding", found)
        elif self.vae_dtype != self.loaded_dtype:
            origin, self.loaded_dtype = self.source.origin | {"dtype": self.vae_dtype}, self.vae_dtype
            self.handle = ModelHandle(self.handle.parallel_config, _RUNNER, origin)
        return not found

    def clone(self) -> LaunchedVAE:
        """A copy that decodes on the same workers. ComfyUI's own method, where it has one, builds a plain VAE."""
        twin = copy.copy(self)
        twin.patcher = self.patcher.clone()
        return twin

    def decode(
        self, samples_in: torch.Tensor, vae_options: dict[str, Any] | None = None, term_pbar_desc: str | None = None
    ) -> torch.Tensor:
        """Seamless, so equal to stock's untiled result; in tiles if memory runs out.

        `term_pbar_desc` labels a terminal bar over the batch in newer ComfyUI. There is no such bar here.
        """
        if not self.runs_split():
            return super().decode(samples_in, vae_options or {})
        require_latent(samples_in, self.latent_channels)

        def describe(tiling: Tiling | None) -> Decode[torch.Tensor]:
            if tiling is None:
                return self._whole(samples_in, vae_options or {})
            frames, height, width = tiling.size
            # Stock's tile_x runs down the picture, and its tile_y across.
            sizes = {"tile_t": frames, "tile_x": height, "tile_y": width, "overlap": (OVERLAP,) * 3}
            return self._tiled(lambda vae: vae.decode_tiled_3d(samples_in, **sizes))

        return decode_whole(self.handle, describe, samples_in.shape[2:]).movedim(1, -1)

    def decode_tiled(self, samples: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Stock's tiles, blended by stock's own loop as they arrive."""
        if not self.runs_split():
            return super().decode_tiled(samples, *args, **kwargs)
        require_latent(samples, self.latent_channels)
        return decode(self.handle, self._tiled(lambda vae: vae.decode_tiled(samples, *args, **kwargs)))

    def _whole(self, samples: torch.Tensor, options: dict[str, Any]) -> Decode[torch.Tensor]:
        at_once = 1
        if len(samples) > 1 and is_diffusion(self.first_stage_model.decoder):
            # Stock decodes as many samples at once as fit, and they share one draw of noise. Free memory would change
            # with the workers, so this goes by the device's total.
            at_once = int(mm.get_total_memory(self.device) / self.memory_used_decode(samples.shape, self.vae_dtype))

        def join(outputs: Iterator[torch.Tensor]) -> torch.Tensor:
            videos = list(outputs)
            return self.process_output(videos[0] if len(videos) == 1 else torch.cat(videos)).to(self.output_device)

        return self._describe(list(samples.split(max(1, at_once))), options, join)

    def _tiled(self, tiled: vae_tiles.Tiled) -> Decode[torch.Tensor]:
        latents = vae_tiles.tiles_of(self, tiled)
        planned, bar = iter(latents), comfy.utils.ProgressBar(len(latents))

        def output_for(outputs: Iterator[torch.Tensor], latent: torch.Tensor) -> torch.Tensor:
            expected = next(planned, None)
            if expected is None or not torch.equal(latent.nan_to_num(), expected.nan_to_num()):
                raise installation.interface_changed("its tiled decode chose other tiles the second time")
            return next(outputs)

        job = self._describe(latents, {}, lambda outputs: vae_tiles.blend(self, tiled, partial(output_for, outputs)))
        return replace(job, progress=bar.update_absolute)

    def _describe(
        self, latents: list[torch.Tensor], options: dict[str, Any], blend: Callable[..., torch.Tensor]
    ) -> Decode[torch.Tensor]:
        tiles, first = vae_tiles.tiles_for(self, latents, options), latents[0]
        working_bytes = self.memory_used_decode(first.shape, self.vae_dtype) * len(first) / tiles[0].cells
        pixel_values = self.output_channels * self.spacial_compression_decode() ** 2
        footprint = Footprint(working_bytes, pixel_values, self.vae_dtype.itemsize)
        return Decode(layers_of(decoder_of(self.first_stage_model)), tiles, footprint, blend, self.vae_output_dtype())
