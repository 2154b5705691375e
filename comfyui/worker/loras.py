"""Applying the caller's weight patches, such as LoRAs and merges, to a worker's weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import comfy.float
import comfy.lora
import comfy.ops
import comfy.utils
import torch
from comfy.model_management import lora_compute_dtype
from comfy.quant_ops import QuantizedTensor
from torch import nn

from ...parallel.files import FileRef
from ...parallel.packet import map_leaves
from ...parallel.weights.checkpoint import map_safetensors
from ...parallel.weights.inventory import WeightEdit
from ...workers.worker.context import WorkerContext
from ..shared.weight_patches import ADAPTERS, TENSOR_PREFIX, MergedWeight, SentLoras
from .gguf_layers import GgufLayer, patched_as_in_pack


def install_loras(
    sent: SentLoras, patcher: Any, ctx: WorkerContext, prefix: str = "diffusion_model."
) -> dict[str, WeightEdit]:
    """Give `patcher` the caller's patches. Returns the edits for the weight manager, by the network's names."""
    tensors = {digest: tensor for bundle in sent["bundles"] for digest, tensor in bundle.items()}
    dynamic, merged, layers = sent["dynamic"], MergedFiles(ctx.locate), dict(patcher.model.named_modules())
    small_layers, uncast = (set(dynamic["small_layers"]), set(dynamic["uncast"])) if dynamic else (set(), set())
    is_gguf = any(isinstance(layer, GgufLayer) for layer in layers.values())

    def classic_edit(key: str, entries: object = None, num_bytes: int = 0) -> WeightEdit:
        apply = partial(patcher.patch_weight_to_device, key, ctx.device, return_weight=True, force_cast=True)
        return WeightEdit(entries, apply, num_bytes, is_uncast=key in uncast)

    edits: dict[str, WeightEdit] = {}
    for path, layer in layers.items():
        is_forced = sent["force_cast"] and not dynamic
        _set_casting(layer, is_cast=sent["force_cast"] or path in small_layers, is_forced=is_forced)
        if isinstance(layer, GgufLayer):
            layer.patches = {}
        if path in small_layers:
            edits |= {key: classic_edit(key) for key, _ in layer.named_parameters(path, recurse=False)}
    patcher.patches = {}
    for key, entries in sent["patches"].items():
        if not key.startswith(prefix):
            continue
        path, _, name = key.rpartition(".")
        layer, (rebuilt, num_bytes) = patcher.model.get_submodule(path), _rebuilt(entries, tensors, merged)
        patcher.patches[key] = rebuilt
        if isinstance(layer, GgufLayer) and name in layer.quantised:
            layer.patches[name] = rebuilt
        elif is_gguf:
            edits[key] = WeightEdit(entries, partial(patched_as_in_pack, rebuilt, layer, name), num_bytes)
        elif not dynamic or path in small_layers:
            edits[key] = classic_edit(key, entries, num_bytes)
        elif hasattr(layer, "comfy_cast_weights"):  # the dynamic patcher patches no other layers
            apply = partial(_patched_dynamically, rebuilt, layer, key, dynamic["dtype"])
            edits[key] = WeightEdit((entries, dynamic["dtype"]), apply, num_bytes)
    return {key.removeprefix(prefix): edit for key, edit in edits.items()}


def _set_casting(layer: nn.Module, is_cast: bool, is_forced: bool) -> None:
    """Whether it casts its weights to its input's dtype, and whether it does so even if they are quantised."""
    for flag, is_set in (("comfy_cast_weights", is_cast), ("comfy_force_cast_weights", is_forced)):
        vars(layer).pop(flag, None)
        if is_set and hasattr(layer, "comfy_cast_weights"):
            setattr(layer, flag, True)


def _patched_dynamically(patches: list[Any], layer: nn.Module, key: str, dtype: torch.dtype) -> torch.Tensor:
    """The weight that dynamic VRAM keeps on the device: see `resolve_cast_module_with_vbar` in comfy/ops.py.

    That patches in the dtype of the layer's input, and rounds with the layer's name for a seed.
    """
    path, _, name = key.rpartition(".")
    weight, seed = getattr(layer, name), comfy.utils.string_to_seed(path)
    if isinstance(layer, comfy.ops.fp8_ops.Linear) and layer.weight.dtype == torch.float8_e4m3fn:
        dtype = lora_compute_dtype(weight.device)
    elif weight.dtype == torch.float32 and not isinstance(weight, QuantizedTensor):
        dtype = torch.float32  # a model that builds a layer so also feeds it so
    is_quantised = isinstance(weight, QuantizedTensor)
    plain = weight.to(dtype=dtype).dequantize() if is_quantised else weight.to(dtype, copy=True)
    patched = comfy.lora.calculate_weight(patches, plain, key, intermediate_dtype=dtype)
    if is_quantised:
        return weight.requantize_from_float(patched, scale="recalculate", stochastic_rounding=seed).to(weight.dtype)
    return comfy.float.stochastic_rounding(patched, weight.dtype, seed=seed)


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
