"""Sorting the foreign code in a network: patches that go to the workers, and causes for running unsplit."""

from __future__ import annotations

from itertools import chain
from typing import Any, NamedTuple

from comfy.model_patcher import ModelPatcher
from torch import nn

from ...models.guard import Change, function_in, name_of
from ..family import Family
from ..shared import known_patches
from ..shared.description import HOOK
from . import causes
from .causes import NETWORK_PREFIX
from .culprits import Cause
from .patches import CodePatch, Packer

ONE_HOST_ONLY = "Code goes to no other host, so choose devices on this one, or remove that node"

# These run in this process, as wrappers of the whole model do.
_AROUND_NETWORK = (f"{NETWORK_PREFIX}forward", f"{NETWORK_PREFIX}{HOOK}")


class Found(NamedTuple):
    patches: list[CodePatch]
    causes: list[Cause]


class PatchFinder:
    def __init__(self, family: Family, can_send_code: bool) -> None:
        self._network = family.network
        self.can_send_code = can_send_code
        self.packer = Packer(family)
        self._failures: dict[frozenset[object], str] = {}  # by the code of a call's patches

    def find(self, changes: list[Change], patcher: ModelPatcher, options: dict[str, Any]) -> Found:
        """For a call of `patcher`'s network, which has these `changes`, with these transformer options."""
        found, by_path = Found([], []), {}
        for change in changes:
            if change.path in _AROUND_NETWORK:
                continue
            if change.is_on_instance:
                by_path[change.path.removeprefix(NETWORK_PREFIX)] = change.code, str(change)
            else:
                found.causes.append(Cause(str(change), change.code))
        for path, code in _below_network(patcher.object_patches).items():
            by_path[path] = code, f'the object patch "{NETWORK_PREFIX}{path}"'
        for path, (code, what) in by_path.items():
            if self.packer.takes(path, code) and not self._hides_patched_weights(patcher, path, code):
                found.patches.append(CodePatch("object", path, code, what))
            else:
                found.causes.append(Cause(what, code))
        for key, code in options.get("patches_replace", {}).get("dit", {}).items():
            if key[0] == "double_block" and (block := self.packer.block_path(key[1])):  # the network reads no others
                found.patches.append(CodePatch("block", block, code, f'the block patch "dit" ({name_of(code)})'))
        if (code := options.get("optimized_attention_override")) and causes.backend_name(options) is None:
            what = f"the attention override {name_of(code)}"
            if known_patches.lookup(code):
                found.patches.append(CodePatch("attention", "", code, what))
            else:
                found.causes.append(
                    Cause(what, code, "Remove that node, and choose the attention with ComfyUI's flags")
                )
        if not self.can_send_code:
            found.causes.extend(Cause(patch.what, patch.code, ONE_HOST_ONLY) for patch in found.patches)
        elif self._failures and (reason := self._failures.get(_identity(found.patches))):
            found.causes.extend(self.give_up(found.patches, reason))
        return found

    def _hides_patched_weights(self, patcher: ModelPatcher, path: str, code: object) -> bool:
        """ComfyUI finds a LoRA's layers by name, so it passes over those that a wrapping module has renamed."""
        if not isinstance(code, nn.Module):
            return False
        prefix = f"{NETWORK_PREFIX}{path}."
        keys = chain(patcher.patches, *patcher.hook_patches.values())
        own = dict(code.named_parameters())
        return any(key.startswith(prefix) and key.removeprefix(prefix) not in own for key in keys)

    def give_up(self, patches: list[CodePatch], reason: str) -> list[Cause]:
        """These patches have failed on their way or on the workers. Trying again would load the workers in vain."""
        self._failures[_identity(patches)] = reason
        if not patches:
            what = f"a {type(self._network).__name__}, which fails its start-up comparison ({reason})"
            return [Cause(what, fix="Bypass the launcher for it", loader_of="model")]
        suspects = [patch for patch in patches if known_patches.lookup(patch.code) is None] or patches
        fix = f"The reason: {reason}. Remove that node to use all devices"
        return [Cause(patch.what, patch.code, fix) for patch in suspects]


def _below_network(by_key: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(NETWORK_PREFIX): each for key, each in by_key.items() if key.startswith(NETWORK_PREFIX)}


def _identity(patches: list[CodePatch]) -> frozenset[object]:
    return frozenset(getattr(function_in(patch.code), "__code__", type(patch.code)) for patch in patches)
