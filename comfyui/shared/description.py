"""A model as plain data: each submodule's class, attributes, helper objects and hooks, and the code they reach.

ComfyUI's process and a worker each describe their own copy. Whatever differs could change the video.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Iterable
from itertools import chain
from types import MethodType

import torch
from torch import nn

from ...models.guard import is_compiled
from .reach import ATOMS, Reach, identity_of, name_of_class
from .weight_identity import digest_of

# Attributes, each with the reason why it may differ between ComfyUI's process and a worker.
_MAY_DIFFER = re.compile(
    r"""
    (prev_)?comfy_(force_)?cast_weights | comfy_patched_weights | .*_comfy_model_dtype  # whether a layer is offloaded
    | _v | _v_.* | _pin.* | _prefetch | _comfy_graph | seed_key | dynamic_.*  # where dynamic VRAM keeps it
    | model_(loaded_weight_memory|lowvram|offload_buffer_memory) | lowvram_patch_counter | current_.*  # bookkeeping
    | .*_lowvram_function  # a LoRA, which is sent
    | factory_kwargs | can_assign_sd  # they only steer loading
    | splitreel_.*  # the split, on a worker
    | _full_precision_mm  # each card uses the products that it has
    """,
    re.VERBOSE,
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_DEEPEST = 4  # of helper objects and containers within each other
HOOK = "()"  # stands for an attribute's name in the key of a module's hooks


class Description:
    """`entries` are by a submodule's path, or by "path.attribute". `values` has the objects behind them.

    `methods` are called from outside, beside `forward`. `reach` is that of a larger whole, if it is known.
    Layers of the package `stand_ins` are described by their kind alone, as a worker has layers of its own for them.
    """

    def __init__(
        self, root: nn.Module, methods: Iterable[str] = (), stand_ins: str | None = None, reach: Reach | None = None
    ) -> None:
        self.entries: dict[str, str] = {}
        self.values: dict[str, object] = {}
        self.attributes: dict[str, str] = {}  # by key: the name that code would read it by
        self._stand_ins = stand_ins
        self._classes: set[type] = set()
        self._objects: list[object] = []
        self._contents: list[Collection[object]] = []  # live views
        self._add_module("", root)
        self.reach = reach or Reach(self._classes, methods)
        self.glance = Glance(self._objects, self._contents, self.reach)

    def _add(self, key: str, entry: str, value: object) -> None:
        self.entries[key], self.values[key] = entry, value

    def _add_module(self, path: str, module: nn.Module) -> None:
        if is_compiled(module):  # it computes what the module inside it does
            return self._add_module(path, module.get_submodule("_orig_mod"))
        prefix, kind = path and f"{path}.", type(module)
        self._objects.append(module)
        self._contents += [vars(module).values(), module._modules.values()]
        hooks = [vars(module)[name].values() for name in _HOOKS]
        self._contents += hooks
        if first_hook := next(chain(*hooks), None):
            self._add(prefix + HOOK, identity_of(first_hook), first_hook)
        base = next(each for each in kind.__mro__ if each.__module__.startswith("torch.nn."))
        if self._stand_ins and base is not nn.Module and hasattr(module, "comfy_cast_weights"):
            self._add(path, base.__name__, base if _is_from(kind, (self._stand_ins, "comfy", __package__)) else kind)
            self._classes.add(base)
            names = vars(module).keys() & {"forward", *getattr(base, "__constants__", ())}
        else:
            # Whether plain layers cast their weights follows the device.
            self._add(path, name_of_class(kind).replace(":manual_cast.", ":disable_weight_init."), kind)
            self._classes.add(kind)
            names = vars(module).keys() - _OF_EVERY_MODULE
        for name in names:
            self._add_attribute(prefix + name, name, vars(module)[name], module, 0)
        for name, child in module._modules.items():
            if child is not None:
                self._add_module(prefix + name, child)

    def _add_attribute(self, key: str, name: str, value: object, owner: object, depth: int) -> None:
        if _may_differ(name, value):
            return
        if (
            isinstance(value, MethodType)
            and value.__self__ is owner
            and value.__func__ is getattr(type(owner), name, 0)
        ):
            return  # a method that was merely put back
        self._add(key, self._entry_for(key, value, depth), value)
        self.attributes[key] = name

    def _entry_for(self, key: str, value: object, depth: int) -> str:
        if isinstance(value, torch.Tensor):
            return digest_of(value)
        if isinstance(value, (list, set, dict, tuple)) and depth < _DEEPEST:
            items = value.values() if isinstance(value, dict) else value
            self._contents += [] if isinstance(value, tuple) else [items]
            entries = [self._entry_for(f"{key}.{index}", item, depth + 1) for index, item in enumerate(items)]
            return repr((sorted(entries) if isinstance(value, set) else entries, isinstance(value, dict) and [*value]))
        is_helper = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ATOMS)
        if is_helper and depth < _DEEPEST and type(value).__module__ != "builtins":
            self._objects.append(value)
            self._classes.add(type(value))
            self._contents.append(vars(value).values())
            for name, inner in vars(value).items():
                self._add_attribute(f"{key}.{name}", name, inner, value, depth + 1)
        return identity_of(value).replace(":manual_cast", ":disable_weight_init")


class Glance:
    """Whether every object of a description is still the very same. That is quick enough for each call."""

    def __init__(self, objects: list[object], contents: list[Collection[object]], reach: Reach) -> None:
        self._objects, self._reach = objects, reach
        self._contents = [*contents, *(vars(kind).values() for kind in reach.classes)]
        self._seen = self._look()

    def has_changed(self) -> bool:
        now = self._look()
        return len(now) != len(self._seen) or not all(map(operator.is_, now, self._seen))

    def _look(self) -> list[object]:
        found = (each.table.get(each.name) for each in self._reach.found.values())
        code = (part for function in self._reach.functions for part in (function.__code__, function.__defaults__))
        return [*map(type, self._objects), *chain.from_iterable(self._contents), *found, *code]


def _may_differ(name: str, value: object) -> bool:
    if name in ("weight_function", "bias_function") and isinstance(value, list):  # ComfyUI's own apply LoRAs
        return all(_is_from(type(each), ("comfy",)) for each in value)
    return isinstance(value, torch.device) or _MAY_DIFFER.fullmatch(name) is not None


def _is_from(kind: type, packages: Iterable[str | None]) -> bool:
    return any(kind.__module__.partition(".")[0] == (package or "").partition(".")[0] for package in packages)
