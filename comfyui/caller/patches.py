"""In ComfyUI's process: packing the patches of one call for the workers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ...parallel.memory import gigabytes
from ...workers.caller.input_cache import Reused
from ..family import Family
from ..shared import known_patches, pickling, state
from ..shared.known_patches import Limits
from ..shared.patch_sites import Code, Outcome, Place, SentPatches, Site
from ..shared.pickling import Unsendable

_MOST_TENSOR_BYTES = 1 << 29  # they are compared and uploaded at every call


@dataclass(frozen=True, eq=False)
class Patch:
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
        parts = path.split(".")
        outer = (".".join(parts[:depth]) for depth in range(1, len(parts) + 1))
        return next((self._blocks[each] for each in outer if each in self._blocks), None)

    def takes(self, path: str, code: object) -> bool:
        """Whether workers can put `code` at `path`: it must be a method or a module, in or of a block."""
        is_member = path.rpartition(".")[0] in self._modules and callable(code)
        return is_member and self.block_around(path) is not None

    def pack(self, patches: list[Patch], options: dict[str, Any]) -> Parcel:
        """Raises Unsendable. `options` are the call's transformer options, without patches and wrappers."""
        patches = _reached(patches)
        sites = [self._site(patch) for patch in patches]
        has_unknown = any(site["limits"] is None for site in sites)
        if has_unknown:
            code = Code(patches=[], options=options, attributes=self._foreign_attributes())
        else:
            read = {(site["limits"] or {}).get("mask_option") for site in sites}
            code = Code(patches=[], options={key: options[key] for key in options if key in read}, attributes={})
        code["patches"] = [patch.code for patch in patches]
        pickled = pickling.dumps(code, self._paths)
        if (size := sum(tensor.nbytes for tensor in pickled.tensors)) > _MOST_TENSOR_BYTES:
            raise Unsendable(f"it holds {gigabytes(size)} of tensors")
        tensors = [Reused(tensor) for tensor in pickled.tensors]
        generators = state.generator_states() if has_unknown else None
        sent = SentPatches(sites=sites, code=pickled.data, tensors=tensors, generators=generators, only_block=None)
        return Parcel(sent, code, pickled.objects, self._modules)

    def _site(self, patch: Patch) -> Site:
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

    def _foreign_attributes(self) -> dict[str, dict[str, Any]]:
        """Layers with weights are left out, as ComfyUI keeps its own notes on those."""
        found = {}
        for path, module in self._modules.items():
            if (stock := self._stock_attributes.get(type(module))) is not None:
                names = [name for name in vars(module) if name not in stock and "comfy" not in name]
                found[path] = {name: vars(module)[name] for name in names}
        return found

    @cached_property
    def _stock_attributes(self) -> dict[type, set[str]]:
        with torch.random.fork_rng(devices=[]):
            tiny = self._family.tiny(1)[0]
        names: dict[type, set[str]] = {}
        for module in tiny.modules():
            if next(module.children(), None) is not None:
                names.setdefault(type(module), set()).update(dir(module))
        return names


def _reached(patches: list[Patch]) -> list[Patch]:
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
            for name in before[path] - attributes.keys():
                del own[name]
            own.update(attributes)
