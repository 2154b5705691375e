"""The patches of other packs that can run on each rank's own tokens, and under which limits.

They are recognised by name. A pack's update may change what one does, so its first use is compared with the unsplit
result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypedDict

from ...models.guard import function_in
from .. import families


class Limits(TypedDict, total=False):
    whole_batch: bool  # it tells guidance branches apart by their place in the batch
    fused_flag: str  # this attribute of the patch's object is turned off, as its fused path would bypass the exchange
    mask_option: str  # this option holds mask(queries, keys, ...), of which a rank needs the rows of its own tokens
    # It replaces a whole attention layer only to call this global, kernel([q, k, v], dtype). If "", to save memory.
    kernel: str


@dataclass(frozen=True)
class Known:
    limits: Limits
    wraps: str = ""  # the variable in its closure that holds the forward that it wraps
    is_active: Callable[[Any], bool] = lambda patch: True  # a call in which it does nothing proves nothing
    inlines: str = ""  # the layer whose forward its fused path never calls, and so neither a patch on that


# By file, then the outermost and the innermost name around the code. Each family's `patches.py` adds its own.
KNOWN_PATCHES: dict[str, Known] = {
    # ComfyUI
    "nodes_slg.SkipLayerGuidanceDiT.skip": Known({}),
    "nodes_slg.SkipLayerGuidanceDiTSimple.skip": Known({}),
    # KJNodes
    "model_optimization_nodes.PathchSageAttentionKJ.attention_override_sage": Known({}),
    "model_optimization_nodes.CheckpointLoaderKJ.attention_override_sage": Known({}),
    "model_optimization_nodes.DiffusionModelLoaderKJ.attention_override_sage": Known({}),
    "model_optimization_nodes.PatchFlashAttentionKJ.attention_override_flash": Known({}),
}
# Nodes whose code we have read. None writes to a weight, or changes a model between the calls of a sampling.
LISTED_NODES = {
    *("VAELoaderKJ", "DiffusionModelLoaderKJ", "CheckpointLoaderKJ", "PathchSageAttentionKJ", "PatchTritonVAE"),
    *("ModelPatchTorchSettings", "UnetLoaderGGUF", "UnetLoaderGGUFAdvanced", "Power Lora Loader (rgthree)"),
    *("Any Switch (rgthree)", "Context (rgthree)", "Context Big (rgthree)", "Context Switch (rgthree)"),
}


def is_listed(node_class: str) -> bool:
    return any(
        node_class in each for each in (LISTED_NODES, *(file.LISTED_NODES for file in families.modules("patches")))
    )


def lookup(patch: object) -> list[tuple[str, Known]] | None:
    """The names and entries of `patch` and of those that it wraps, or None if any of them is unknown."""
    function = function_in(patch) or function_in(type(patch).__call__)
    if function is None:
        return None
    code, outermost = function.__code__, function.__qualname__.partition(".")[0]
    name = ".".join([PurePath(code.co_filename).stem, *dict.fromkeys([outermost, code.co_name])])
    tables = (KNOWN_PATCHES, *(file.KNOWN_PATCHES for file in families.modules("patches")))
    known = next((table[name] for table in tables if name in table), None)
    if known is None:
        return None
    found = [(name, known)]
    if not known.wraps:
        return found
    inner = closure_of(function).get(known.wraps)
    if is_stock_forward(inner):
        return found
    wrapped = lookup(inner)
    return None if wrapped is None else found + wrapped


def inlined_layer(patch: object) -> str | None:
    """The layer that `patch`, as it is set, computes without calling it."""
    for _, known in lookup(patch) or ():
        if known.inlines and getattr(closure_of(function_in(patch))["self"], known.limits["fused_flag"]):
            return known.inlines
    return None


def closure_of(function: Any) -> dict[str, Any]:
    cells = function.__closure__ or ()
    return {name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, cells, strict=True)}


def is_stock_forward(code: Any) -> bool:
    return hasattr(code, "__func__") and code.__func__ is getattr(type(code.__self__), "forward", None)
