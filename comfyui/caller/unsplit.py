"""Running a launched network in ComfyUI's process, under a stock patcher with the same patches."""

from __future__ import annotations

from typing import Any

import comfy.hooks
import comfy.model_management as mm
from comfy.model_patcher import ModelPatcher
from torch import nn

# What a patcher holds that acts on the network.
_FIELDS = ("patches", "patches_uuid", "weight_wrapper_patches", "force_cast_weights", "injections", "hook_patches")


class Unsplit:
    """`stock` is the patcher that went into the first launcher, and `launched` one that came out."""

    is_loading = False

    def __init__(self, stock: ModelPatcher, launched: ModelPatcher) -> None:
        twin = stock.clone()
        for name in _FIELDS:
            setattr(twin, name, getattr(launched, name))
        twin.object_patches = {key: each for key, each in launched.object_patches.items() if key != "diffusion_model"}
        twin.hook_mode = comfy.hooks.EnumHookMode.MinVram
        self.patcher = twin.get_non_dynamic_delegate() if twin.hook_patches and twin.is_dynamic() else twin
        self._base = stock.model
        self._room: int | None = None  # that was asked for when it was loaded
        self._hooks_version: str | None = None

    def load(self, room: int) -> None:
        """In mid-run, with `room` to work in. A dynamic patcher makes more as it goes."""
        if self._room is not None and (room <= self._room or self.patcher.is_dynamic()):
            return
        # The models in use are asked for again, or ComfyUI could unload them to make room.
        in_use = [each for each in mm.loaded_models(only_currently_used=True) if each and each.model is not self._base]
        Unsplit.is_loading = True
        try:
            mm.load_models_gpu([self.patcher, *in_use], room)
        finally:
            Unsplit.is_loading = False
        self._room, self._hooks_version = room, None

    def use_hooks(self, hooks: comfy.hooks.HookGroup | None, version: str) -> None:
        if version != self._hooks_version:
            self.patcher.patch_hooks(hooks)
            self._hooks_version = version

    def network(self, options: dict[str, Any] | None = None) -> nn.Module:
        """ComfyUI fetches blocks ahead only under a dynamic patcher, and it has asked the launched one."""
        if options and "prefetch_dynamic_vbars" in options:
            options["prefetch_dynamic_vbars"] = self.patcher.is_dynamic()
        return self.patcher.model.diffusion_model
