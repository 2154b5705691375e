"""Everything about a MODEL, or one call of it, that workers would not reproduce."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import comfy.float
import comfy.lora
import comfy.weight_adapter
from comfy.ldm.modules import attention
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...models.guard import Change, name_of
from ...parallel.packet import NotPlainData, check_plain
from ..shared.reach import is_foreign
from ..shared.weight_patches import WeightPatches
from . import loras
from .culprits import Cause

NETWORK_PREFIX = "diffusion_model."
# Run around the network, in ComfyUI's process.
_CALLER_SIDE = ("wrappers", "callbacks")
_PATCHES = ("patches_replace", "optimized_attention_override")

STOCK_MULTI_GPU = Cause("ComfyUI's own multi-GPU split", fix="The launcher splits guidance too, so remove that node")


def in_patcher(patcher: ModelPatcher) -> Iterator[Cause]:
    for key, wrappers in patcher.weight_wrapper_patches.items():
        yield Cause(f'the weight wrapper on "{key}"', wrappers[0])
    for key, injections in patcher.injections.items():
        if injections:
            yield Cause(f'the injection "{key}"', injections[0].inject, "If it is a LoRA, apply it with Load LoRA")
    if patcher.get_additional_models_with_key("multigpu"):
        yield STOCK_MULTI_GPU


def in_weight_patches(patches: WeightPatches) -> Iterator[Cause]:
    for key in loras.unsendable(patches):
        fix = "Ordinary LoRAs work. For a merge of quantised models, save it and load that"
        if any(loras._reshapes(patch, key) for _, patch, *_ in patches[key]):
            fix = "It changes that weight's shape, so save the patched model with ModelSave and load that file"
        yield Cause(f"the weight patch on {key}", fix=fix, is_in=functools.partial(_has_unsendable_patch, key))


def _has_unsendable_patch(key: str, patcher: ModelPatcher) -> bool:
    return any(loras.unsendable({key: patcher.patches.get(key, [])}))


def in_changes(changes: Iterable[Change]) -> Iterator[Cause]:
    return (Cause(str(change), change.code) for change in changes)


def in_lora_code() -> Iterator[Cause]:
    """Workers apply weight patches with ComfyUI's own functions, which some packs replace."""
    functions = [comfy.lora.calculate_weight, comfy.float.stochastic_rounding]
    functions += [adapter.calculate_weight for adapter in comfy.weight_adapter.adapters]
    return (Cause(f"a LoRA under a replaced {name_of(each)}", each) for each in functions if is_foreign(each))


def in_layer_attention(network: nn.Module, options: dict[str, Any]) -> Iterator[Cause]:
    """A file can choose int8 or sparse attention per layer, in later versions of ComfyUI."""
    if "optimized_attention_override" in options:
        return
    for name, module in network.named_modules():
        if name.endswith(".comfy_attention") and getattr(module, "function", None):
            fix = "Choose one attention for all layers with ComfyUI's Model Attention Backend node"
            yield Cause(f"the attention that this file chooses for {name.rpartition('.')[0]}", fix=fix)


def in_inputs(inputs: dict[str, Any]) -> Iterator[Cause]:
    for key, value in inputs.items():
        if key != "transformer_options" and (problem := _why_not_plain(value)):
            yield Cause(f'the model input "{key}" ({problem})', value)


def in_options(network: nn.Module, options: dict[str, Any]) -> Iterator[Cause]:
    """Apart from block patches and an attention override, which `PatchFinder` deals with."""
    kind: type = type(network)
    for key, value in own_options(options).items():
        # Samplers and wrappers keep their own objects here. Those that the network never reads can stay.
        if _network_reads(kind, key) and (problem := _why_not_plain(value)):
            yield Cause(f'the option "{key}" ({problem})', value)


def own_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in (*_CALLER_SIDE, *_PATCHES)}


def plain_options(options: dict[str, Any]) -> dict[str, Any]:
    """The transformer options that go to the workers as data."""
    return {key: value for key, value in own_options(options).items() if not _why_not_plain(value)}


def backend_name(options: dict[str, Any]) -> str | None:
    """The name of the registered attention function that ComfyUI's own node has chosen, if it has."""
    override: Any = options.get("optimized_attention_override")
    if getattr(override, "__module__", None) == "comfy.model_patcher":
        wrapped = [cell.cell_contents for cell in override.__closure__ or ()]
        for name, function in attention.REGISTERED_ATTENTION_FUNCTIONS.items():
            if wrapped == [function] and function.__module__ == attention.__name__:
                return name
    return None


def _why_not_plain(value: object) -> str | None:
    try:
        check_plain(value)
    except NotPlainData as error:
        return str(error)
    return None


@functools.cache
def _network_reads(kind: type, key: str) -> bool:
    files = {sys.modules[each.__module__] for each in kind.__mro__ if each.__module__.startswith("comfy.")}
    source = "".join(inspect.getsource(file) for file in (*files, attention))
    return f'"{key}"' in source or f"'{key}'" in source
