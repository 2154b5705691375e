"""What cannot cross to the workers is refused by name, never left out."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Container
from typing import Any

from comfy.ldm.lightricks import av_model, model
from comfy.ldm.modules import attention

from ..models.guard import find_changes, name_of
from ..parallel.packet import NotPlainData, check_plain

# Run around the network, in ComfyUI's process.
_CALLER_SIDE = ("wrappers", "callbacks")
_BLOCK_PATCHES = ("patches", "patches_replace")
STOCK_PACKAGES = ("comfy", "torch")


def cannot_cross(what: str, fix: str = "Remove the node that adds it") -> ValueError:
    return ValueError(f"{what} cannot cross to Splitreel's workers. {fix}, or bypass the launcher.")


def check_patcher(patcher: Any) -> None:
    for key in patcher.object_patches:
        if key.partition(".")[0] == "diffusion_model":
            raise cannot_cross(f'The object patch "{key}"')
    for key in patcher.weight_wrapper_patches:
        raise cannot_cross(f'The weight wrapper on "{key}"')
    for key, injections in patcher.injections.items():
        if injections:
            raise cannot_cross(f'The injection "{key}"', "If it is a LoRA, apply it with Load LoRA instead")
    if patcher.get_additional_models_with_key("multigpu"):
        raise cannot_cross("ComfyUI's own multi-GPU split", "The launcher splits guidance too: remove that node")
    link = getattr(patcher.model.diffusion_model, "link", None)
    if link is not None:
        check_network(link.network, link.patched_by_others)


def check_network(network: Any, patched_by_others: Container[str]) -> None:
    """Refuse foreign code, but for other branches' object patches, which ComfyUI undoes by itself."""
    for change in find_changes(network, "diffusion_model", STOCK_PACKAGES):
        parts = change.path.split(".")
        if not any(".".join(parts[:depth]) in patched_by_others for depth in range(1, len(parts) + 1)):
            raise cannot_cross(f"The network has {change}, which", "Disable that node pack")


def check_layer_attention(network: Any, model_options: dict[str, Any]) -> None:
    """Refuse a file that chooses int8 or sparse attention per layer, as later versions of ComfyUI allow."""
    if "optimized_attention_override" in model_options.get("transformer_options", {}):
        return
    for name, module in network.transformer_blocks.named_modules(prefix="transformer_blocks"):
        if getattr(getattr(module, "comfy_attention", None), "function", None):
            fix = "Choose one attention for all layers with ComfyUI's Model Attention Backend node"
            raise cannot_cross(f"The attention that this file chooses for {name}", fix)


def check_inputs(inputs: dict[str, Any]) -> None:
    for key, value in inputs.items():
        try:
            check_plain(value)
        except NotPlainData as error:
            raise cannot_cross(f'The model input "{key}" ({error})') from None


def plain_options(options: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The transformer options that cross, and the name of the attention function if a node chose one."""
    plain, backend = {}, None
    for key, value in options.items():
        if key in _BLOCK_PATCHES:
            for kind, patches in value.items():
                if patches:
                    first = next(iter(patches.values() if isinstance(patches, dict) else patches))
                    raise cannot_cross(f'The block patch "{kind}" ({name_of(first)})')
        elif key == "optimized_attention_override":
            backend = _backend_name(value)
        elif key not in _CALLER_SIDE:
            try:
                check_plain(value)
                plain[key] = value
            except NotPlainData as error:
                # Samplers and wrappers keep their own objects here. Those that the network never reads can stay.
                if _network_reads(key):
                    raise cannot_cross(f'The option "{key}" ({error})') from None
    return plain, backend


def _backend_name(override: Any) -> str:
    """The name of the registered attention function that ComfyUI's own node has wrapped in `override`."""
    if getattr(override, "__module__", None) == "comfy.model_patcher":
        wrapped = [cell.cell_contents for cell in override.__closure__ or ()]
        for name, function in attention.REGISTERED_ATTENTION_FUNCTIONS.items():
            if wrapped == [function] and function.__module__ == attention.__name__:
                return name
    raise cannot_cross(f"The attention override {name_of(override)}", "Remove its node and use ComfyUI's flags")


@functools.cache
def _network_reads(key: str) -> bool:
    source = "".join(inspect.getsource(module) for module in (model, av_model, attention))
    return f'"{key}"' in source or f"'{key}'" in source
