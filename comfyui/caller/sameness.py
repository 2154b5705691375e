"""Would a worker compute what this process would? The answer comes from comparing both copies of a model in full."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ...models.guard import Change
from ...parallel.files import RELOAD
from ...workers.caller.model_handle import ModelHandle
from ..shared.ambient import ambient_code
from ..shared.description import HOOK, Description
from ..shared.reach import identity_of, is_foreign
from ..shared.weight_identity import PLACE, digest_of, places_of, weights_of
from .culprits import Cause
from .loaded_files import has_known_provenance

_LASTING = f"Remove that node. {RELOAD}"
FORCE_FORWARD = "comfy_force_forward"  # packs set it beside a patch, so that no fused path goes past. It is sent too


class Sameness:
    """Compares `module`, which `patcher` holds under `prefix`, with the `reference` of the runner behind `handle`.

    Only the keys that start with one of `within` count. `methods` and `stand_ins` are as for a `Description`.
    """

    def __init__(
        self,
        patcher: ModelPatcher,
        module: nn.Module,
        prefix: str,
        handle: ModelHandle,
        methods: Sequence[str],
        within: Sequence[str] = ("",),
        stand_ins: str | None = None,
    ) -> None:
        self._patcher = patcher
        self._module = module
        self._prefix = prefix
        self._handle = handle
        self._methods = methods
        self._within = tuple(within)
        self._stand_ins = stand_ins
        self._description: Description | None = None
        self._changes: list[Change] = []
        self._causes: list[Cause] | None = None
        # What the worker has answered so far.
        self._layers: dict[str, str] = {}
        self._code: dict[str, str] = {}
        self._weights: dict[str, Any] = {}
        self._digests: dict[str, str] = {}
        self._accepted: dict[str, str] = {}  # the identity that each weight had when it was found equal

    @property
    def has_asked(self) -> bool:
        return bool(self._layers)

    def causes(self, kind: str) -> list[Cause]:
        """The whole comparison, ahead of one piece of work. `kind` is "VAE" or "CLIP"."""
        found = [Cause(str(change), change.code) for change in self.look()] or self.differences()
        if found or has_known_provenance(self._patcher, kind):
            return found
        return self.changed_weights(self.weight_identities())

    def look(self) -> list[Change]:
        """Describe the model again if anything has moved. Returns the code that no worker has; this asks none."""
        if self._description is None or self._description.glance.has_changed():
            self._description = Description(self._module, self._methods, self._stand_ins)
            self._changes, self._causes = list(self._foreign_code(self._description)), None
        return self._changes

    def differences(self, but: Callable[[object], bool] = lambda code: False) -> list[Cause]:
        """All else that differs as of the last `look`, apart from the weights. `but` names ambient code of our own."""
        if self._causes is None:
            assert self._description is not None
            self._causes = [*self._other_layers(self._description), *self._other_code(self._description)]
        seeing_all = [each for each in ambient_code() if not but(each)]
        return [*self._causes, *(Cause("a hook or a mode that sees every layer", each) for each in seeing_all)]

    def unread_attributes(self) -> dict[str, dict[str, object]]:
        """By submodule, what nodes have put on it that no stock code reads. Their own code may."""
        description, found = self._description, dict[str, dict[str, object]]()
        assert description is not None
        for key, name in description.attributes.items():
            path = key.removesuffix(name).rstrip(".")
            is_own = path not in description.attributes and not self._is_read(description, key)
            if is_own and description.entries[key] != self._layers.get(key):
                found.setdefault(path, {})[name] = description.values[key]
        return found

    def weight_identities(self) -> dict[str, str]:
        """Reads every byte that could have been written. It asks no worker, so it can run beside a call."""
        weights = self._unpatched_weights()
        places = places_of(weights)
        return {name: places.get(name) or digest_of(weight) for name, weight in weights.items()}

    def changed_weights(self, identities: Mapping[str, str]) -> list[Cause]:
        theirs = self._weights = self._weights or self._ask("weights")
        assert self._description is not None
        read = self._description.reach.names
        names = [name for name in theirs.keys() ^ identities.keys() if name.rpartition(".")[2] in read]
        changed = [name for name in names if name.startswith(self._within)]
        new = [name for name in identities if theirs.get(name) and identities[name] != self._accepted.get(name)]
        to_read = [name for name in new if identities[name] != theirs[name][0]]
        if lacking := [name for name in to_read if name not in self._digests]:
            self._digests |= self._ask("digests", lacking)
        weights = self._unpatched_weights() if to_read else {}
        for name in to_read:
            weight, (_, stored_dtype, dtype) = weights[name], theirs[name]
            # Under dynamic VRAM, ComfyUI leaves a weight as its file has it, and casts it as it is used.
            is_as_stored = weight.dtype == stored_dtype != dtype or PLACE in identities[name]
            if (digest_of(weight.to(dtype)) if is_as_stored else identities[name]) != self._digests[name]:
                changed.append(name)
        self._accepted |= {name: identities[name] for name in set(new).difference(changed)}
        return [Cause(f"the weight {name}, which differs from the one in its file", fix=_LASTING) for name in changed]

    def _unpatched_weights(self) -> dict[str, Tensor]:
        """With those that ComfyUI has set aside in place of the ones that have a LoRA on."""
        patcher = self._patcher
        originals = {key: kept[0] for key, kept in (patcher.hook_backup | patcher.backup).items()}
        originals = {key.removeprefix(self._prefix): kept for key, kept in (patcher.backup_buffers | originals).items()}
        weights = weights_of(self._module)
        return {name: originals.get(name, weights[name]) for name in weights if name.startswith(self._within)}

    def _foreign_code(self, description: Description) -> Iterator[Change]:
        for key in self._compared_keys(description, description.entries):
            value, path, name = description.values[key], f"{self._prefix}{key}".rstrip("."), key.rpartition(".")[2]
            owner = description.values.get(key.rpartition(".")[0])
            if name == HOOK:
                yield Change(f"a hook on {path.removesuffix('.' + HOOK)}", path, value)
            elif key not in description.attributes:
                if is_foreign(value):
                    yield Change(f"a foreign class as {path}", path, value)
            elif callable(value) and isinstance(owner, type) and inspect.isfunction(getattr(owner, name, None)):
                yield Change(f"a replaced {path}", path, value, is_on_instance=True)
            elif is_foreign(value):
                yield Change(f"a replaced {path}", path, value)
        for key, found in description.reach.found.items():
            if is_foreign(found.value):
                yield Change(f"a replaced {_code_name(key)}", key, found.value)

    def _other_layers(self, description: Description) -> Iterator[Cause]:
        ours, theirs = description.entries, self._layers or self._ask("layers")
        self._layers, known = theirs, {change.path.removeprefix(self._prefix) for change in self._changes}
        differing = {key: None for key in ours | theirs if ours.get(key, "None") != theirs.get(key, "None")}
        for key in self._compared_keys(description, differing):
            if key not in known and key.rpartition(".")[0] not in differing:
                what = "setting" if key in description.attributes else "layer" if key in ours else "removal of"
                yield Cause(f"the {what} {key}, which a node has changed", fix=_LASTING)

    def _other_code(self, description: Description) -> Iterator[Cause]:
        found = {key: each.value for key, each in description.reach.found.items() if not is_foreign(each.value)}
        if lacking := list(found.keys() - self._code.keys()):
            self._code |= self._ask("code", lacking)
        for key, value in found.items():
            if identity_of(value) != self._code[key]:
                yield Cause(f"a changed {_code_name(key)}", fix="Remove the node that changes it, and restart ComfyUI")

    def _compared_keys(self, description: Description, keys: Mapping[str, object]) -> Iterator[str]:
        """Leaves out attributes that no stock code reads, and those in which it keeps notes between its own calls."""

        def counts(key: str) -> bool:
            name = description.attributes.get(key)
            if name is None:
                return True
            is_note = name in description.reach.stored and not callable(description.values[key])
            return self._is_read(description, key) and not is_note and counts(key.rpartition(".")[0])

        return (key for key in keys if key.startswith(self._within) and counts(key))

    def _is_read(self, description: Description, key: str) -> bool:
        """Stock code can find an attribute that a node has added only by getattr, or in place of one of the class's."""
        name, owner = description.attributes[key], description.values.get(key.rpartition(".")[0])
        is_added = self.has_asked and key not in self._layers
        if is_added and not hasattr(owner if isinstance(owner, type) else type(owner), name):
            return name in description.reach.quoted and name != FORCE_FORWARD
        return name in description.reach.names and name != FORCE_FORWARD

    def _ask(self, what: str, *arguments: object) -> Any:
        return self._handle.call("describe", {"what": what, "arguments": list(arguments)}, is_work=False)[0]


def _code_name(key: str) -> str:
    module, _, name = key.partition(":")
    return name if "." in name else f"{module}.{name}"
