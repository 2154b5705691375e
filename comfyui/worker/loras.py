"""Applying the caller's weight patches, such as LoRAs and merges, to a worker's weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...parallel.files import FileRef
from ...parallel.packet import map_leaves
from ...parallel.weights.checkpoint import map_safetensors
from ...parallel.weights.inventory import WeightEdit
from ...workers.worker.context import WorkerContext
from ..shared.weight_patches import ADAPTERS, TENSOR_PREFIX, MergedWeight, SentLoras
from .gguf_layers import GgufLinear


def install_loras(
    sent: SentLoras, patcher: Any, ctx: WorkerContext, prefix: str = "diffusion_model."
) -> dict[str, WeightEdit]:
    """Give `patcher` the caller's patches. Returns the edits for the weight manager, by the network's names."""
    tensors = {digest: tensor for bundle in sent["bundles"] for digest, tensor in bundle.items()}
    for module in patcher.model.modules():
        for flag in ("comfy_cast_weights", "comfy_force_cast_weights"):
            vars(module).pop(flag, None)
            if sent["force_cast"] and hasattr(module, "comfy_cast_weights"):
                setattr(module, flag, True)
        if isinstance(module, GgufLinear):
            module.patches = []
    patcher.patches, patches, merged = {}, {}, MergedFiles(ctx.locate)
    for key, entries in sent["patches"].items():
        path, _, name = key.rpartition(".")
        if not key.startswith(prefix):
            continue
        owner = patcher.model.get_submodule(path)
        rebuilt, num_bytes = _rebuilt(entries, tensors, merged)
        if isinstance(owner, GgufLinear) and owner.quantisation and name == "weight":
            owner.patches = rebuilt
            continue
        patcher.patches[key] = rebuilt
        apply = partial(patcher.patch_weight_to_device, key, ctx.device, return_weight=True)
        patches[key.removeprefix(prefix)] = WeightEdit(entries, apply, num_bytes)
    return patches


def _rebuilt(entries: list[Any], tensors: dict[str, torch.Tensor], merged: MergedFiles) -> tuple[list[Any], int]:
    """One weight's patches as ComfyUI holds them, and the bytes of their tensors."""
    sizes = []

    def to_tensor(leaf: Any) -> Any:
        if not (isinstance(leaf, str) and leaf.startswith(TENSOR_PREFIX)):
            return leaf
        sizes.append(tensors[leaf].nbytes)
        return tensors[leaf]

    def rebuild(strength: float, patch: Any, *rest: Any) -> tuple[Any, ...]:
        if isinstance(patch, dict):
            adapter = object.__new__(ADAPTERS[patch["adapter"]])
            vars(adapter).update(patch["fields"])
            patch = adapter
        elif isinstance(patch, list):  # another model's weight, and then that model's own patches
            patch = [merged.restore(patch[0]), *(rebuild(*entry) for entry in patch[1:])]
            sizes.append(patch[0][0].nbytes)
        return strength, patch, *rest

    return [rebuild(*entry) for entry in map_leaves(entries, to_tensor)], sum(sizes)


class MergedFiles:
    """Maps each file once."""

    def __init__(self, locate: Callable[[FileRef], Path]) -> None:
        self._locate = locate
        self._mapped: dict[str, dict[str, torch.Tensor]] = {}

    def restore(self, weight: MergedWeight) -> tuple[torch.Tensor, Any]:
        """The mapped weight, and the function that ComfyUI calls on its float32 copy."""
        ref = weight["merged_from"]
        if ref["path"] not in self._mapped:
            self._mapped[ref["path"]] = map_safetensors(self._locate(ref))
        return self._mapped[ref["path"]][weight["name"]], lambda copy, **_: copy.to(weight["dtype"]).to(copy.dtype)
