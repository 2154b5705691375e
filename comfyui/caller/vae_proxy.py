"""The VAE that the launcher returns: a stock VAE that decodes and encodes on the workers, by its family's plan.

All else is the loader's own, so the latent statistics and saving work as they do without the launcher.
"""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Callable, Iterator
from functools import partial

import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher

from ...models.decode.driver import require_latent
from ...models.guard import replaced_methods
from ...parallel.decode.halo import DoesNotFit
from ...workers.caller.config import ParallelConfig
from ...workers.caller.model_handle import ModelHandle
from ..shared import installation
from ..vae_plan import Coder, VaePlan, plan_of
from .causes import in_changes
from .culprits import Cause
from .fallback import Fallback
from .hollow_vae import HollowVAE, OddSize, Remote
from .sameness import Sameness
from .sources import Source, find_source

logger = logging.getLogger("splitreel")

_RUNNERS = {"decode": "comfyui.worker.decoder:Decoder", "encode": "comfyui.worker.decoder:Encoder"}
_NOTICES = {"decode": "Decoding", "encode": "Encoding"}
_TOO_LIGHT = {"AudioVAE": "an audio VAE", "TAEHV": "a tiny preview VAE"}  # by the end of the class's name


def launch_vae(vae: comfy.sd.VAE, parallel_config: ParallelConfig, fallback: Fallback | None = None) -> comfy.sd.VAE:
    """`vae` with its work on the workers wherever it can be. Nothing starts or loads before its first use."""
    fallback = fallback or Fallback()
    vae.throw_exception_if_invalid()
    model = vae.first_stage_model
    kind = type(model).__name__
    if light := next((what for ending, what in _TOO_LIGHT.items() if kind.endswith(ending)), None):
        logger.info("Splitreel: the launcher's vae is %s, which stays in ComfyUI's process.", light)
        return vae
    if (plan := plan_of(model)) is None:
        what, fix = f"a {kind}, which is not a video VAE that they know", "Leave the launcher's vae input empty"
        return _unsplit(vae, [Cause(what, fix=fix, loader_of="vae")], fallback)
    if plan.stays_because:
        logger.warning(
            "Splitreel: %s It runs in ComfyUI's process, so that the video stays the same.", plan.stays_because
        )
        return vae
    if getattr(vae, "handles_tiling", False) != plan.tiles_itself or not hasattr(vae, "decode_tiled_3d"):
        raise installation.interface_changed("the VAE tiles in another way")
    # An earlier run's object patches may still be in the module. ComfyUI puts them in again at each load.
    vae.patcher.unpatch_model(unpatch_weights=False)
    source = getattr(vae, "source", None) if isinstance(vae, LaunchedVAE) else None
    source = source or find_source(vae.patcher, model, vae.vae_dtype, "vae", fallback.launcher_id)
    if isinstance(source, Cause):
        return _unsplit(vae, [source], fallback)
    if found := list(_own_changes(vae)):  # they are bound to `vae` itself, and would not follow into a copy
        return _unsplit(vae, found, fallback)
    launched = object.__new__(LaunchedVAE)
    launched.__dict__.update(vars(vae))
    launched.source, launched.fallback = source, fallback
    launched.make_handles(parallel_config)
    if fallback.mode == "error" and (found := list(in_changes(launched.samenesses["decode"].look()))):
        fallback.stop_if_asked("Decoding", found)
    return launched


def _unsplit(vae: comfy.sd.VAE, found: list[Cause], fallback: Fallback) -> comfy.sd.VAE:
    """`vae` as it is, but for a notice each time that it decodes: the launcher itself does not run once cached."""
    fallback.stop_if_asked("Decoding", found)

    def announce(decode: Callable[..., torch.Tensor], *args: object, **kwargs: object) -> torch.Tensor:
        fallback.report("Decoding", found)
        return decode(*args, **kwargs)

    twin = copy.copy(vae)
    twin.decode, twin.decode_tiled = partial(announce, twin.decode), partial(announce, twin.decode_tiled)
    return twin


def _own_changes(vae: comfy.sd.VAE, work: str = "decode") -> Iterator[Cause]:
    if type(vae) not in (comfy.sd.VAE, LaunchedVAE):
        yield Cause(f"the class {type(vae).__name__}", type(vae))
    yield from in_changes(change for change in replaced_methods(vae, "vae") if work in change.path)


def _unknown_object_patches(patcher: ModelPatcher) -> dict[str, object]:
    """Leaves out KJNodes' Patch Triton VAE, which fuses a norm with its activation. Workers compute the two apart."""
    patches = patcher.object_patches
    fused = [name for name, patch in patches.items() if type(patch).__name__ == "FusedPixelNorm"]
    owners = {name.rpartition(".")[0] for name in fused if patches[name].silu}
    activations = {f"{owner}.{name}" for owner in owners for name in ("non_linearity", "conv_act")}
    dropped = {name for name in activations if type(patches.get(name)) is torch.nn.Identity}
    return {name: patch for name, patch in patches.items() if name not in (*fused, *dropped)}


class LaunchedVAE(comfy.sd.VAE):
    handles: dict[str, ModelHandle]  # for "decode" and "encode"
    source: Source
    fallback: Fallback
    samenesses: dict[str, Sameness]  # likewise
    loaded_dtype: torch.dtype  # on the workers
    _plan: VaePlan | None = None

    @property
    def handle(self) -> ModelHandle:
        return self.handles["decode"]

    def make_handles(self, parallel_config: ParallelConfig) -> None:
        origin, self.loaded_dtype = self.source.origin | {"dtype": self.vae_dtype}, self.vae_dtype
        self.handles = {
            work: ModelHandle(parallel_config, runner, origin, self.model_size()) for work, runner in _RUNNERS.items()
        }
        self.samenesses = {}
        for work, handle in self.handles.items():
            # What a model does around the modules that workers run, it does in this process.
            within = ("",) if (coder := self.coder(work)).method else coder.modules
            self.samenesses[work] = Sameness(self.patcher, self.first_stage_model, "", handle, [work], within)

    def coder(self, work: str) -> Coder:
        if self._plan is None or self._plan.decoder.model is not self.first_stage_model:
            self._plan = plan_of(self.first_stage_model)
        return getattr(self._plan, f"{work}r")

    def runs_split(self, work: str = "decode") -> bool:
        """Whether the workers would still `work` as this VAE does. A node after the launcher may have changed it."""
        if self.first_stage_model is not self.patcher.model:
            self.fallback.report(_NOTICES[work], [Cause("a replaced vae.first_stage_model")])
            return False
        model, patcher = self.first_stage_model, self.patcher
        patcher.unpatch_model(unpatch_weights=False)  # ComfyUI puts object patches in again at each load
        if self.vae_dtype != self.loaded_dtype:
            self.make_handles(self.handle.parallel_config)
        found = [
            *_own_changes(self, work),
            *(Cause(f"a patch on {name}") for name in patcher.patches),
            *(Cause(f"a patch on {name}", patch) for name, patch in _unknown_object_patches(patcher).items()),
            *in_changes(change for change in replaced_methods(model, "model") if work in change.path),
            *self.source.changed_files(patcher),
        ]
        if found := found or self.samenesses[work].causes("VAE"):
            self.fallback.report(_NOTICES[work], found)
        return not found

    def clone(self) -> LaunchedVAE:
        """A copy that decodes on the same workers. ComfyUI's own method, where it has one, builds a plain VAE."""
        twin = copy.copy(self)
        twin.patcher = self.patcher.clone()
        return twin

    def decode(self, samples_in: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        """Seamless, so equal to stock's untiled result; in stock's tiles if memory runs out."""
        return self._run("decode", "decode", samples_in, *args, **kwargs)

    def decode_tiled(self, samples: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        return self._run("decode", "decode_tiled", samples, *args, **kwargs)

    def encode(self, pixel_samples: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        return self._run("encode", "encode", pixel_samples, *args, **kwargs)

    def encode_tiled(self, pixel_samples: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        return self._run("encode", "encode_tiled", pixel_samples, *args, **kwargs)

    def _run(self, work: str, method: str, volume: torch.Tensor, /, *args: object, **kwargs: object) -> torch.Tensor:
        # One image takes less time than it would take to reach the workers, which may still be starting.
        is_image = work == "encode" and math.prod(volume.shape[:-3]) <= 1
        if not is_image and self.runs_split(work):
            if work == "decode":
                require_latent(volume, self.latent_channels)
            hollow = HollowVAE(Remote(self, self.coder(work), self.handles[work], work))
            try:
                return getattr(hollow, method)(volume, *args, **kwargs)
            except (DoesNotFit, torch.OutOfMemoryError):  # the handler must end first: it keeps the tensors alive
                cause = Cause(
                    "these tiles, for lack of memory", fix="Use smaller ones, or leave the fullest device out"
                )
            except OddSize:
                cell = self.spacial_compression_encode()
                cause = Cause(
                    "this size", fix=f"Make the picture and its tiles a multiple of {cell} pixels, from {2 * cell}"
                )
            del hollow
            self.fallback.report(_NOTICES[work], [cause])
        return getattr(super(), method)(volume, *args, **kwargs)
