"""The weight patches of a launched network, from its patcher and its conditioning's hooks, as a call's arguments."""

from __future__ import annotations

import uuid

from comfy.model_patcher import ModelPatcher

from ..shared.weight_patches import WeightPatches
from . import loras, merges
from .sources import model_files_in_prompt


class NetworkLoras:
    """`stock` is the patcher that went into the first launcher."""

    def __init__(self, stock: ModelPatcher) -> None:
        self._stock = stock
        self.hooks_version = ""
        self._arguments: dict[str, object] = {"lora_version": object()}
        self._patches: tuple[object, WeightPatches] = (None, {})  # by the patcher's version of them

    def hooks_changed(self) -> None:
        self.hooks_version = uuid.uuid4().hex

    def forget(self) -> None:
        """They would keep a LoRA alive."""
        self._patches = (None, {})

    def of(self, patcher: ModelPatcher) -> WeightPatches:
        if self._patches[0] != patcher.patches_uuid:
            self._patches = patcher.patches_uuid, merges.by_file(patcher.patches, model_files_in_prompt())
        return self._patches[1]

    def arguments(self, patcher: ModelPatcher) -> dict[str, object]:
        hooked = patcher.get_combined_hook_patches(patcher.current_hooks)
        is_dynamic = self._stock.is_dynamic() and not patcher.hook_patches  # for hooks, ComfyUI loads the classic way
        dtype = patcher.model.get_dtype_inference()
        version = f"{patcher.patches_uuid} {patcher.force_cast_weights} {self.hooks_version if hooked else ''}"
        version += f" {dtype}" * is_dynamic
        is_plain = not (patcher.patches or hooked or patcher.force_cast_weights or is_dynamic)
        if self._arguments["lora_version"] != (None if is_plain else version):
            own = loras.applied_by_stock(self.of(patcher), self._stock.model)
            patches = own | {key: own.get(key, []) + more for key, more in hooked.items()}
            dynamic = loras.dynamic_loading(self._stock.model, patches, dtype) if is_dynamic else None
            sent = loras.for_sending(patches, patcher.force_cast_weights, version, dynamic)
            self._arguments = {"loras": sent, "lora_version": None if is_plain else version}
        return self._arguments
