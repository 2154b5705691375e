"""A patcher's weight patches, such as LoRAs, on their way to the workers.

Patches travel as plain data, with adapter types by name and each tensor replaced by a digest of its contents. The
tensors travel apart, once, and stay on the workers for as long as ComfyUI holds them. So a change of strength, or a
second node that loads the same file, sends no tensor.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from blake3 import blake3
from comfy.model_management import module_size
from comfy.quant_ops import QuantizedTensor
from torch.utils.weak import WeakIdKeyDictionary

from ...parallel.group import as_bytes
from ...parallel.packet import NotPlainData, check_plain, map_leaves
from ...workers.caller.input_cache import Versioned
from ..shared.weight_patches import ADAPTERS, TENSOR_PREFIX, DynamicLoading, WeightPatches

_THREADED_FROM_BYTES = 1 << 20
_SMALL_LAYER_BYTES = 16 * 1024  # as in `ModelPatcherDynamic.load`


@dataclass(eq=False)
class _Bundle:
    """Tensors that were first met together, by digest. They cross in one message, which a host's workers share."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    name: str = field(default_factory=lambda: uuid.uuid4().hex)


# A bundle lives as long as any tensor of ComfyUI's whose contents it holds.
_known_tensors = WeakIdKeyDictionary()  # to (digest, bundle)
_bundles: weakref.WeakValueDictionary[str, _Bundle] = weakref.WeakValueDictionary()  # by digest


def unsendable(patches: WeightPatches) -> Iterator[str]:
    """The weights whose patches hold code, change their shape, or need the unpatched weights of the whole model."""
    for key, entries in patches.items():
        try:
            check_plain(_without_adapters(entries))
            if any(_kind_of(patch) == "model_as_lora" or _reshapes(patch, key) for _, patch, *_ in entries):
                yield key
        except NotPlainData:
            yield key


def applied_by_stock(patches: WeightPatches, model: torch.nn.Module) -> WeightPatches:
    """Loading skips buffers, and the weights of a module whose children have weights too, such as a block's table."""

    def is_applied(key: str) -> bool:
        path, _, name = key.rpartition(".")
        owner = model.get_submodule(path)
        return name in owner._parameters and all(next(child.parameters(), None) is None for child in owner.children())

    return {key: entries for key, entries in patches.items() if is_applied(key)}


def for_sending(
    patches: WeightPatches, force_cast: bool, version: str, dynamic: DynamicLoading | None = None
) -> dict[str, Any]:
    """A call's argument, which a worker receives as `SentLoras`. It keeps no tensor alive."""
    fresh = _Bundle()
    used: dict[_Bundle, None] = {}

    def to_digest(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf not in _known_tensors:
            digest = _digest(leaf)
            bundle = _bundles.setdefault(digest, fresh)
            bundle.tensors.setdefault(digest, leaf.detach())  # another object, so that `leaf` itself can die
            _known_tensors[leaf] = (digest, bundle)
        digest, bundle = _known_tensors[leaf]
        used[bundle] = None
        return digest

    plain = {key: map_leaves(_without_adapters(entries), to_digest) for key, entries in patches.items()}
    bundles = [_as_argument(bundle) for bundle in used]
    return {
        "patches": Versioned("patches", version, lambda: plain),
        "bundles": bundles,
        "force_cast": force_cast,
        "dynamic": dynamic and Versioned("dynamic", version, lambda: dynamic),
    }


def dynamic_loading(model: torch.nn.Module, patches: WeightPatches, dtype: torch.dtype) -> DynamicLoading:
    """`model` is that of a dynamic patcher, which holds its file's own tensors."""
    loading = DynamicLoading(dtype=dtype, small_layers=[], uncast=[])
    for path, layer in model.named_modules():
        weights = dict(layer.named_parameters(recurse=False)) if hasattr(layer, "comfy_cast_weights") else {}
        is_patched = any(f"{path}.{name}" in patches for name in weights)
        uncast = [
            f"{path}.{name}"
            for name, weight in weights.items()
            if weight.dtype != getattr(layer, f"{name}_comfy_model_dtype", weight.dtype)
        ]
        is_quantised = any(isinstance(weight, QuantizedTensor) for weight in weights.values())
        if (is_patched or is_quantised or uncast) and module_size(layer) <= _SMALL_LAYER_BYTES:
            loading["small_layers"].append(path)
            loading["uncast"] += uncast
    return loading


def _kind_of(patch: object) -> str | None:
    return patch[0] if isinstance(patch, tuple) and isinstance(patch[0], str) else None


def _reshapes(patch: Any, key: str) -> bool:
    if _kind_of(patch) == "diff":
        return len(patch[1]) > 1 and bool(patch[1][1]["pad_weight"])
    return hasattr(patch, "calculate_shape") and patch.calculate_shape(key) is not None


def _without_adapters(entries: list[Any]) -> list[Any]:
    def plain(leaf: Any) -> Any:
        if ADAPTERS.get(type(leaf).__name__) is not type(leaf):
            return leaf
        # Every adapter lists the keys of the whole file, which only loading needs.
        return {"adapter": type(leaf).__name__, "fields": {**vars(leaf), "loaded_keys": None}}

    return map_leaves(entries, plain)


def _as_argument(bundle: _Bundle) -> Versioned:
    alive = weakref.ref(bundle)
    return Versioned(bundle.name, "", lambda: getattr(alive(), "tensors", {}), lambda: alive() is not None)


def _digest(tensor: torch.Tensor) -> str:
    data = as_bytes(tensor.detach().cpu().contiguous()).numpy()
    threads = blake3.AUTO if len(data) >= _THREADED_FROM_BYTES else 1
    hasher = blake3(f"{tensor.dtype} {list(tensor.shape)}".encode(), max_threads=threads)
    return TENSOR_PREFIX + hasher.update(data.data).hexdigest(16)
