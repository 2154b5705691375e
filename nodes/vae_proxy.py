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

from ..models.comfyui import host, loaders, vae_plan
from ..models.comfyui.vae import is_diffusion, layers_of
from ..models.decode.driver import Decode, decode, require_latent
from ..models.decode.fallback import OVERLAP, Tiling, decode_whole
from ..models.guard import find_changes, replaced_methods
from ..parallel.decode.schedule import Footprint
from ..workers.caller.config import ParallelConfig
from ..workers.caller.model_handle import ModelHandle
from .refusals import STOCK_PACKAGES

logger = logging.getLogger("splitreel")

_SERVED = {"VideoVAE", "CausalDiffusionVAE"}
_TOO_LIGHT = {"AudioVAE": "an audio VAE", "TAEHV": "a tiny preview VAE"}
_BYPASS = "Connect it straight to the nodes that use it, and leave the launcher's vae input empty."


def launch_vae(vae: Any, parallel_config: ParallelConfig) -> Any:
    """`vae` with its decoder on the workers. Nothing starts or loads before the first decode."""
    vae.throw_exception_if_invalid()
    model = vae.first_stage_model
    kind = type(model).__name__
    if kind in _TOO_LIGHT:
        logger.info("Splitreel: the launcher's vae is %s, which stays in ComfyUI's process.", _TOO_LIGHT[kind])
        return vae
    if kind not in _SERVED or not type(model).__module__.startswith("comfy.ldm.lightricks."):
        raise ValueError(f"The launcher's vae is a {kind}, not an LTX video VAE. {_BYPASS}")
    if any(getattr(block, "inject_noise", False) for block in model.decoder.modules()):
        logger.warning(
            "Splitreel: this VAE (LTX-Video 0.9.1) draws noise inside its layers, in an order that depends on the "
            "GPU's memory. It decodes in ComfyUI's process, so that the video stays the same."
        )
        return vae
    _refuse_changes(vae)
    origin = loaders.describe(vae.patcher, "VAE", vae.vae_dtype)
    launched: Any = object.__new__(LaunchedVAE)
    vars(launched).update(vars(vae))
    launched.handle = ModelHandle(parallel_config, "models.comfyui.vae:Decoder", origin, vae.model_size())
    return launched


class LaunchedVAE(comfy.sd.VAE):
    handle: ModelHandle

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
        self._check(samples_in)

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
        self._check(samples)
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

    def _tiled(self, tiled: vae_plan.Tiled) -> Decode[torch.Tensor]:
        latents = vae_plan.tiles_of(self, tiled)
        planned, bar = iter(latents), comfy.utils.ProgressBar(len(latents))

        def output_for(outputs: Iterator[torch.Tensor], latent: torch.Tensor) -> torch.Tensor:
            expected = next(planned, None)
            if expected is None or not torch.equal(latent.nan_to_num(), expected.nan_to_num()):
                raise host.interface_changed("its tiled decode chose other tiles the second time")
            return next(outputs)

        job = self._describe(latents, {}, lambda outputs: vae_plan.blend(self, tiled, partial(output_for, outputs)))
        return replace(job, progress=bar.update_absolute)

    def _describe(
        self, latents: list[torch.Tensor], options: dict[str, Any], blend: Callable[..., torch.Tensor]
    ) -> Decode[torch.Tensor]:
        tiles, first = vae_plan.tiles_for(self, latents, options), latents[0]
        working_bytes = self.memory_used_decode(first.shape, self.vae_dtype) * len(first) / tiles[0].cells
        pixel_values = self.output_channels * self.spacial_compression_decode() ** 2
        footprint = Footprint(working_bytes, pixel_values, self.vae_dtype.itemsize)
        return Decode(layers_of(self.first_stage_model.decoder), tiles, footprint, blend, self.vae_output_dtype())

    def _check(self, latent: torch.Tensor) -> None:
        _refuse_changes(self)  # a node after the launcher may have made some
        require_latent(latent, self.latent_channels)


def _refuse_changes(vae: Any) -> None:
    """Refuse a VAE that another node has changed. Workers load the decoder from its file, so that would be lost."""
    if getattr(vae, "handles_tiling", False) or not hasattr(vae, "decode_tiled_3d"):
        raise host.interface_changed("the LTX VAE tiles in another way")
    model, patched = vae.first_stage_model, (*vae.patcher.patches, *vae.patcher.object_patches)
    changes: list[object] = [f"a patch on {name}" for name in patched]
    if type(vae) not in (comfy.sd.VAE, LaunchedVAE):
        changes.append(f"the class {type(vae).__name__}")
    replacements = [*replaced_methods(vae, "vae"), *replaced_methods(model, "model")]
    changes += [change for change in replacements if ".decode" in change.path]
    changes += find_changes(model.decoder, "decoder", STOCK_PACKAGES)
    if changes:
        raise ValueError(f"Workers cannot take this VAE: another node gave it {changes[0]}. {_BYPASS}")
