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
from functools import partial
from typing import Any, TypedDict

import comfy.weight_adapter
import torch
from blake3 import blake3
from torch.utils.weak import WeakIdKeyDictionary

from ...parallel.group import as_bytes
from ...parallel.packet import NotPlainData, check_plain, map_leaves
from ...parallel.weights.inventory import Patch
from ...workers.caller.input_cache import Versioned
from ...workers.worker.context import WorkerContext
from .gguf_files import GgufLinear
from .merges import MergedFiles

_ADAPTERS = {adapter.__name__: adapter for adapter in comfy.weight_adapter.adapters}
_TENSOR_PREFIX = "\0tensor:"
_THREADED_FROM_BYTES = 1 << 20

Patches = dict[str, list[Any]]  # by weight name, as in `ModelPatcher.patches`


class SentLoras(TypedDict):
    """As a worker receives it."""

    patches: Patches
    bundles: list[dict[str, torch.Tensor]]
    force_cast: bool


@dataclass(eq=False)
class _Bundle:
    """Tensors that were first met together, by digest. They cross in one message, which a host's workers share."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    name: str = field(default_factory=lambda: uuid.uuid4().hex)


# A bundle lives as long as any tensor of ComfyUI's whose contents it holds.
_known_tensors = WeakIdKeyDictionary()  # to (digest, bundle)
_bundles: weakref.WeakValueDictionary[str, _Bundle] = weakref.WeakValueDictionary()  # by digest


def unsendable(patches: Patches) -> Iterator[str]:
    """The weights whose patches hold code, change their shape, or need the unpatched weights of the whole model."""
    for key, entries in patches.items():
        try:
            check_plain(_without_adapters(entries))
            if any(_kind_of(patch) == "model_as_lora" or _reshapes(patch, key) for _, patch, *_ in entries):
                yield key
        except NotPlainData:
            yield key


def applied_by_stock(patches: Patches, model: torch.nn.Module) -> Patches:
    """Loading skips buffers, and the weights of a module whose children have weights too, such as a block's table."""

    def is_applied(key: str) -> bool:
        path, _, name = key.rpartition(".")
        owner = model.get_submodule(path)
        return name in owner._parameters and all(next(child.parameters(), None) is None for child in owner.children())

    return {key: entries for key, entries in patches.items() if is_applied(key)}


def for_sending(patches: Patches, force_cast: bool, version: str) -> dict[str, Any]:
    """In the caller: a call's argument for `on_worker`. It keeps no tensor alive."""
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
    return {"patches": Versioned("patches", version, lambda: plain), "bundles": bundles, "force_cast": force_cast}


def on_worker(sent: SentLoras, patcher: Any, ctx: WorkerContext) -> dict[str, Patch]:
    """Give `patcher` the patches from `for_sending`. Returns those for the weight manager, by the network's names."""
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
        if not key.startswith("diffusion_model."):
            continue
        owner = patcher.model.get_submodule(path)
        rebuilt, num_bytes = _rebuilt(entries, tensors, merged)
        if isinstance(owner, GgufLinear) and owner.quantisation and name == "weight":
            owner.patches = rebuilt
            continue
        patcher.patches[key] = rebuilt
        apply = partial(patcher.patch_weight_to_device, key, ctx.device, return_weight=True)
        patches[key.removeprefix("diffusion_model.")] = Patch(entries, apply, num_bytes)
    return patches


def _kind_of(patch: object) -> str | None:
    return patch[0] if isinstance(patch, tuple) and isinstance(patch[0], str) else None


def _reshapes(patch: Any, key: str) -> bool:
    if _kind_of(patch) == "diff":
        return len(patch[1]) > 1 and bool(patch[1][1]["pad_weight"])
    return hasattr(patch, "calculate_shape") and patch.calculate_shape(key) is not None


def _without_adapters(entries: list[Any]) -> list[Any]:
    def plain(leaf: Any) -> Any:
        if _ADAPTERS.get(type(leaf).__name__) is not type(leaf):
            return leaf
        # Every adapter lists the keys of the whole file, which only loading needs.
        return {"adapter": type(leaf).__name__, "fields": {**vars(leaf), "loaded_keys": None}}

    return map_leaves(entries, plain)


def _rebuilt(entries: list[Any], tensors: dict[str, torch.Tensor], merged: MergedFiles) -> tuple[list[Any], int]:
    """One weight's patches as ComfyUI holds them, and the bytes of their tensors."""
    sizes = []

    def to_tensor(leaf: Any) -> Any:
        if not (isinstance(leaf, str) and leaf.startswith(_TENSOR_PREFIX)):
            return leaf
        sizes.append(tensors[leaf].nbytes)
        return tensors[leaf]

    def rebuild(strength: float, patch: Any, *rest: Any) -> tuple[Any, ...]:
        if isinstance(patch, dict):
            adapter = object.__new__(_ADAPTERS[patch["adapter"]])
            vars(adapter).update(patch["fields"])
            patch = adapter
        elif isinstance(patch, list):  # another model's weight, and then that model's own patches
            patch = [merged.restore(patch[0]), *(rebuild(*entry) for entry in patch[1:])]
            sizes.append(patch[0][0].nbytes)
        return strength, patch, *rest

    return [rebuild(*entry) for entry in map_leaves(entries, to_tensor)], sum(sizes)


def _as_argument(bundle: _Bundle) -> Versioned:
    alive = weakref.ref(bundle)
    return Versioned(bundle.name, "", lambda: getattr(alive(), "tensors", {}), lambda: alive() is not None)


def _digest(tensor: torch.Tensor) -> str:
    data = as_bytes(tensor.detach().cpu().contiguous()).numpy()
    threads = blake3.AUTO if len(data) >= _THREADED_FROM_BYTES else 1
    hasher = blake3(f"{tensor.dtype} {list(tensor.shape)}".encode(), max_threads=threads)
    return _TENSOR_PREFIX + hasher.update(data.data).hexdigest(16)
