"""Bringing back what unknown code changed in itself during a call, such as a counter or a cache.

Workers run a copy of the code. Its changes return as plain data and are made to the original, so all state lives in
ComfyUI's process. A change that cannot be told that way fails the call, with the original still untouched.
"""

from __future__ import annotations

import copyreg
import io
import operator
import pickle
import random
import types
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from .pickling import Key, Unsendable, cell_contents, fill_cell, is_importable

Changes = list[tuple[Key, list[Any]]]  # the new contents of each object that changed

_ATOMS = (types.NoneType, bool, int, float, str, range, slice, torch.dtype)
_CODE = (types.CodeType, types.MethodType, types.ModuleType, types.FunctionType, type, staticmethod, classmethod)
_UNCHANGING = (*_ATOMS, *_CODE, bytes, tuple, frozenset, property, partial, torch.device)
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, torch.Size)}


class Snapshot:
    """On a worker: the `objects` of a pickle, as they are before the code runs."""

    def __init__(self, objects: dict[Key, Any]) -> None:
        self._objects = objects
        self._keys = {id(obj): key for key, obj in objects.items()}
        own = {key: obj for key, obj in objects.items() if _kind_of(key) in (None, "globals")}
        self._contents = {key: found for key, obj in own.items() if (found := _contents(key, obj)) is not None}
        self._tensors = {key: obj.clone() for key, obj in objects.items() if _kind_of(key) == "tensor"}
        opaque = [obj for key, obj in own.items() if key not in self._contents and not isinstance(obj, _UNCHANGING)]
        self._opaque = [(obj, self._fingerprint(obj)) for obj in opaque]

    def changes(self) -> Changes:
        for obj, fingerprint in self._opaque:
            if self._fingerprint(obj) != fingerprint:
                raise Unsendable(f"it keeps its state in a {type(obj).__name__}")
        changes: Changes = []
        new_containers: set[int] = set()
        for key, before in self._contents.items():
            now = _contents(key, self._objects[key]) or []
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                changes.append((key, [self._encode(item, new_containers) for item in now]))
        tensors = {key: self._objects[key] for key in self._tensors}
        return changes + [(key, [now]) for key, now in tensors.items() if not torch.equal(now, self._tensors[key])]

    def _encode(self, value: Any, new_containers: set[int]) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) in self._keys:
            return ["same", self._keys[id(value)]]
        if type(value) is torch.Tensor:
            return ["tensor", value, value.device.type != "cpu"]
        if isinstance(value, torch.device):
            return ["device", value.type != "cpu"]
        if isinstance(value, types.MethodType):
            kind, items = "method", [value.__func__, value.__self__]
        elif type(value) is dict:
            kind, items = "dict", list(chain.from_iterable(value.items()))
        elif type(value) in _CONTAINERS.values():
            kind, items = type(value).__name__, list(value)
        else:
            raise Unsendable(f"it keeps a new {type(value).__name__} between calls")
        if isinstance(value, (list, dict, set)):
            if id(value) in new_containers:
                raise Unsendable(f"it keeps a new {kind} in two places")
            new_containers.add(id(value))
        return [kind, *(self._encode(item, new_containers) for item in items)]

    def _fingerprint(self, obj: object) -> bytes:
        """Of an object whose state only pickling can see, such as a deque."""
        file, keys = io.BytesIO(), self._keys

        class Pickler(pickle.Pickler):
            def persistent_id(self, other: object) -> Key | None:
                return None if other is obj or type(other) in (*_ATOMS, tuple) else keys.get(id(other))

        pickler = Pickler(file)
        pickler.fast = True  # no memo, so that equal states give equal bytes
        try:
            pickler.dump(obj)
        except (pickle.PicklingError, TypeError, ValueError) as error:
            raise Unsendable(f"it holds a {type(obj).__name__}") from error
        return file.getvalue()


def apply_changes(changes: Changes, objects: dict[Key, Any], device: torch.device) -> None:
    """In the caller, to the `objects` that it pickled. `device` is where the model would have run."""

    def decode(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, *rest = value
        if kind == "same":
            return objects[rest[0]]
        if kind in ("tensor", "device"):
            place = device if rest[-1] else torch.device("cpu")
            return rest[0].to(place, copy=True) if kind == "tensor" else place
        items = [decode(item) for item in rest]
        if kind == "method":
            return types.MethodType(*items)
        return dict(_pairs(items)) if kind == "dict" else _CONTAINERS[kind](items)

    for key, contents in changes:
        if _kind_of(key) == "tensor":
            objects[key].copy_(contents[0])
        else:
            _refill(key, objects[key], [decode(item) for item in contents])


def generator_states() -> list[Any]:
    """Of the global random generators on the host: torch's, Python's and NumPy's."""
    name, words, *rest = np.random.get_state()
    return [torch.get_rng_state(), random.getstate(), (name, np.asarray(words).tolist(), *rest)]


def set_generator_states(states: list[Any]) -> None:
    torch.set_rng_state(states[0].clone())
    random.setstate(states[1])
    np.random.set_state(states[2])


def _kind_of(key: Key) -> str | None:
    return None if isinstance(key, int) else key[0]


def _contents(key: Key, obj: Any) -> list[Any] | None:
    """What `obj` holds, with a mapping's keys and values by turns. None if that cannot be changed from outside."""
    if type(obj) in (list, set):
        return list(obj)
    if isinstance(obj, types.CellType):
        return cell_contents(obj)
    if isinstance(obj, (type, types.FunctionType)) and is_importable(obj):
        return None
    if isinstance(obj, type) or _kind_of(key) == "globals":
        entries = vars(obj) if isinstance(obj, type) else obj
        return [each for name, value in entries.items() if name[:2] != "__" != name[-2:] for each in (name, value)]
    if isinstance(obj, dict) and type(obj).__module__ in ("builtins", "collections"):
        return list(chain.from_iterable(obj.items()))
    return list(chain.from_iterable(vars(obj).items())) if _is_all_attributes(obj) else None


def _is_all_attributes(obj: object) -> bool:
    if isinstance(obj, (types.FunctionType, types.SimpleNamespace, nn.Module)):
        return True
    kind = type(obj)
    pickles_plainly = all(
        getattr(kind, name, None) is getattr(object, name, None)
        for name in ("__reduce__", "__reduce_ex__", "__getstate__", "__new__")
    )
    return pickles_plainly and hasattr(obj, "__dict__") and not copyreg._slotnames(kind)  # type: ignore[attr-defined]


def _refill(key: Key, obj: Any, contents: list[Any]) -> None:
    if isinstance(obj, list):
        obj[:] = contents
    elif isinstance(obj, types.CellType):
        fill_cell(obj, contents)
    elif isinstance(obj, type):
        for name, value in _pairs(contents):
            setattr(obj, name, value)
    elif _kind_of(key) == "globals":  # the worker had only those that the code uses
        obj.update(_pairs(contents))
    else:
        entries = obj if isinstance(obj, (dict, set)) else vars(obj)
        entries.clear()
        entries.update(contents if isinstance(obj, set) else dict(_pairs(contents)))


def _pairs(items: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(items[::2], items[1::2], strict=True)
