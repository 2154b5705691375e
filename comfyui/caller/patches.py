"""In ComfyUI's process: packing the patches of one call for the workers."""

from __future__ import annotations

import re
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from ...parallel.memory import gigabytes
from ...parallel.weights.inventory import take_apart
from ...workers.caller.input_cache import Reused
from ..family import Family
from ..shared import known_patches, pickling, state
from ..shared.known_patches import Limits
from ..shared.patch_sites import OUTSIDE_BLOCKS, Code, Outcome, Place, SentPatches, Site
from ..shared.pickling import Unsendable
from ..shared.reach import ATOMS, identity_of, reach_of_copy
from .sameness import FORCE_FORWARD

_MOST_TENSOR_BYTES = 1 << 29  # they are compared and uploaded at every call
_WEIGHTS = {"weight", "bias", "parameters", "named_parameters", "state_dict"}


@dataclass(frozen=True, eq=False)
class CodePatch:
    place: Place
    path: str  # below the network: of the method or the module that it replaces, or of the block
    code: Any
    what: str  # for a notice


class Packer:
    """For one network, which must have no object patches in it when this is made."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._modules = dict(family.network.named_modules())
        self._paths = {module: path for path, module in self._modules.items()}
        self._blocks = {self._paths[block]: index for index, block in enumerate(family.blocks)}

    def block_path(self, index: int) -> str | None:
        return list(self._blocks)[index] if 0 <= index < len(self._blocks) else None

    def block_around(self, path: str) -> int | None:
        if path in self._family.replaceable:
            return OUTSIDE_BLOCKS
        parts = path.split(".")
        outer = (".".join(parts[:depth]) for depth in range(1, len(parts) + 1))
        return next((self._blocks[each] for each in outer if each in self._blocks), None)

    def takes(self, path: str, code: object) -> bool:
        """Whether workers can put `code` at `path`: it must be a method or a module, in or of a block."""
        is_member = path.rpartition(".")[0] in self._modules and callable(code)
        return is_member and self.block_around(path) is not None

    def pack(
        self, patches: list[CodePatch], options: dict[str, Any], attributes: dict[str, dict[str, object]]
    ) -> Parcel:
        """Raises Unsendable. `options` are the call's transformer options, without patches and wrappers.

        `attributes` are those that nodes have put on the network's modules, by path.
        """
        patches = _reached(patches)
        sites = [self._site(patch) for patch in patches]
        has_unknown = any(site["limits"] is None for site in sites)
        if not has_unknown:
            read = {(site["limits"] or {}).get("mask_option") for site in sites}
            options = {key: options[key] for key in options if key in read}
            attributes = {
                path: {FORCE_FORWARD: each[FORCE_FORWARD]} for path, each in attributes.items() if FORCE_FORWARD in each
            }
        code = Code(patches=[patch.code for patch in patches], options=options, attributes=attributes)
        pickled = pickling.dumps(code, self._paths)
        if (size := sum(tensor.nbytes for tensor in pickled.tensors)) > _MOST_TENSOR_BYTES:
            raise Unsendable(f"it holds {gigabytes(size)} of tensors")
        sent = SentPatches(
            sites=sites,
            code=pickled.data,
            tensors=[Reused(tensor) for tensor in pickled.tensors],
            generators=state.generator_states() if has_unknown else None,
            reached=self._outside_state(pickled) if has_unknown else {},
            only_block=None,
        )
        return Parcel(sent, code, pickled.objects, self._modules)

    def _outside_state(self, pickled: pickling.Pickled) -> dict[str, str]:
        """What unknown code finds in libraries. Raises Unsendable if a copy of it would lack some of its state."""
        reach, objects = reach_of_copy(pickled.objects.values()), pickled.objects.values()
        if reach.names & {"environ", "getenv", "putenv"}:
            raise Unsendable("it uses the environment's variables")
        if reach.names & _WEIGHTS and any(name == "data" or re.fullmatch(r"[a-z]\w*_", name) for name in reach.names):
            raise Unsendable("it may write to weights")
        for key, found in reach.found.items():
            if not (callable(found.value) or isinstance(found.value, (*ATOMS, tuple, ModuleType))):
                raise Unsendable(f"it uses the state in {key.replace(':', '.')}")
        tensors = [tensor for tensor in pickled.tensors if tensor.numel()]
        storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        weights = (take_apart(weight)[0][0] for weight in self._family.network.parameters()) if tensors else ()
        has_view = len(storages) < len(tensors) or any(
            each.untyped_storage().data_ptr() in storages for each in weights
        )
        if has_view or any(isinstance(each, np.ndarray) and each.base is not None for each in objects):
            raise Unsendable("it holds a view of another tensor")
        return {key: identity_of(found.value) for key, found in reach.found.items()}

    def _site(self, patch: CodePatch) -> Site:
        entries = known_patches.lookup(patch.code)
        limits = Limits()
        for _, entry in entries or ():
            limits.update(entry.limits)
        return Site(
            place=patch.place,
            path=patch.path,
            block=self.block_around(patch.path),
            limits=None if entries is None else limits,
            active=[name for name, entry in entries or () if entry.is_active(patch.code)],
        )


def _reached(patches: list[CodePatch]) -> list[CodePatch]:
    """Leaves out those that a fused path goes past. The plain path, which the workers take, would call them."""
    passed = {
        f"{patch.path.removesuffix('.forward')}.{layer}.forward"
        for patch in patches
        if (layer := known_patches.inlined_layer(patch.code))
    }
    return [patch for patch in patches if patch.path not in passed]


@dataclass(frozen=True)
class Parcel:
    sent: SentPatches
    _code: Code
    _objects: dict[pickling.Key, Any]
    _modules: dict[str, nn.Module]

    def commit(self, outcome: Outcome, options: dict[str, Any], device: torch.device) -> None:
        """Leave the unknown code, the network and the call's `options` as running it here would have."""
        before = {path: set(attributes) for path, attributes in self._code["attributes"].items()}
        state.apply_changes(outcome["changes"], self._objects, device)
        state.set_generator_states(outcome["generators"])
        options.update(self._code["options"])
        for path, attributes in self._code["attributes"].items():
            own = vars(self._modules[path])
            for name in before.get(path, set()) - attributes.keys():
                del own[name]
            own.update(attributes)
