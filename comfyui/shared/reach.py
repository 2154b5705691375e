"""The functions, classes and settings that some code reaches by name, in `comfy`, in `torch` and in other libraries."""

from __future__ import annotations

import dis
import functools
import re
import sys
import zlib
from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from ...models.guard import function_in
from ...parallel.imports import import_module
from .pickling import cell_contents, is_library

ATOMS = (type(None), bool, int, float, str, bytes, torch.dtype, Enum)
# By "module:name", each with the reason why it may differ between ComfyUI's process and a worker.
_MAY_DIFFER = re.compile(
    r"""
    comfy\.model_management:(?!cast_|in_training).*  # they choose devices and move weights, which workers do themselves
    | comfy\.(memory_management|model_prefetch|pinned_memory|model_patcher):.* | comfy_aimdo.*  # likewise
    | comfy\.patcher_extension:.*  # wrappers run in ComfyUI's process
    | comfy\.utils:(PROGRESS|ProgressBar).* | (logging|tqdm|warnings|sys)\b.*  # they only report
    | torch\.(_dynamo|compiler|cuda)\b.*  # their state is each process's own
    """,
    re.VERBOSE,
)
_CALLED_UNNAMED = ("forward", "__call__", "__getattr__", "__getitem__", "__iter__")


class Found(NamedTuple):
    table: Mapping[str, object]
    name: str
    value: object


class _Names(NamedTuple):
    used: frozenset[str]  # globals, attributes, imports, and strings such as those given to getattr
    quoted: frozenset[str]  # those strings alone
    stored: frozenset[str]  # attributes that it assigns


class Reach:
    """`found` is by "module:name" or "module:Class.name".

    It starts from these `methods` of the `classes`, and follows code in `comfy` and `torch.nn` to its end. Of a pack's
    `functions` it takes only what they name themselves, but every setting.
    """

    def __init__(
        self, classes: Iterable[type] = (), methods: Iterable[str] = (), functions: Collection[FunctionType] = ()
    ) -> None:
        self._is_of_a_pack = bool(functions)
        self.modules: set[ModuleType] = set()
        self.found: dict[str, Found] = {}
        self.names = {*_CALLED_UNNAMED, *methods}
        self.quoted: set[str] = set()
        self.stored: set[str] = set()  # outside constructors, so these hold what one call leaves for the next
        self.functions: set[FunctionType] = set()
        self.classes = {base for kind in classes for base in kind.__mro__[:-1]} | {torch.Tensor}
        for function in functions:
            self._follow(function)
        count = -1
        while count != (count := len(self.found)):  # each method may name more methods
            for kind in list(self.classes):
                for name in [name for name in vars(kind) if self._is_reached(kind, name)]:
                    self._note(name_of_class(kind) + "." + name, vars(kind), name)

    def _is_reached(self, kind: type, name: str) -> bool:
        if name.startswith("__") and name not in _CALLED_UNNAMED:  # a layer's constructor shows in its attributes
            return not issubclass(kind, nn.Module) and isinstance(vars(kind)[name], FunctionType)
        return name in self.names

    def _note(self, key: str, table: Mapping[str, object], name: str) -> None:
        value = table[name]
        if key in self.found or (_MAY_DIFFER.fullmatch(key) and (callable(value) or not self._is_of_a_pack)):
            return
        self.found[key] = Found(table, name, value)
        if self._is_of_a_pack:
            return
        if isinstance(value, type) and value.__module__.startswith("comfy.") and not issubclass(value, nn.Module):
            self.classes.update(value.__mro__[:-1])
        elif (function := _function_of(value)) and home_of(function).startswith(("comfy.", "torch.nn.")):
            self._follow(function)

    def _follow(self, function: FunctionType) -> None:
        if function in self.functions:
            return
        self.functions.add(function)
        names, home = _names_in(function.__code__), home_of(function)
        self.names |= names.used
        self.quoted |= names.quoted
        self.stored |= names.stored if function.__name__ != "__init__" else set()
        held = [value for cell in function.__closure__ or () for value in cell_contents(cell)]
        for inner in filter(None, map(_function_of, held)):
            if is_library(home) and is_library(home_of(inner)):
                self._follow(inner)
        imported = [sys.modules.get(name) for name in _imports_in(function.__code__)]
        globals_used = [function.__globals__[name] for name in names.used & function.__globals__.keys()]
        modules: list[Any] = [*held, *imported, *globals_used, *(function.__defaults__ or ()), sys.modules.get(home)]
        seen = set()
        for module in modules:
            if _is_library_module(module) and module not in seen:
                seen.add(module)
                self.modules.add(module)
                for name in names.used & vars(module).keys():
                    if isinstance(value := vars(module)[name], ModuleType):
                        modules.append(value)
                    if getattr(value, "__name__", None) != f"{module.__name__}.{name}":  # imported or not, as needed
                        self._note(f"{module.__name__}:{name}", vars(module), name)


def reach_of_copy(objects: Iterable[object]) -> Reach:
    """Of the packs' functions among the objects of a pickle."""
    return Reach(functions=[each for each in objects if isinstance(each, FunctionType) and is_foreign(each)])


def identity_of(value: object) -> str:
    """The same text in two processes for the same code or setting. Of any other object it gives the class."""
    if isinstance(value, ATOMS):
        return repr(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(identity_of, value))})"
    if isinstance(value, type):
        return name_of_class(value)
    if function := _function_of(value):
        if home_of(function).partition(".")[0] == "torch":  # it wraps some of its own once its compiler is imported
            return f"torch's {function.__name__}"
        code, keywords = function.__code__, getattr(value, "keywords", None) or function.__kwdefaults__ or {}
        constants = [each for each in (*code.co_consts, *(function.__defaults__ or ())) if isinstance(each, ATOMS)]
        digest = zlib.crc32(code.co_code + repr([code.co_names, constants, identity_of((*keywords.items(),))]).encode())
        return f"{home_of(function)}:{function.__qualname__} {digest}"
    if isinstance(value, ModuleType) or (callable(value) and hasattr(value, "__name__")):
        return f"{type(value).__name__} {value.__name__}"
    return f"a {type(value).__name__}"


def identities_at(keys: Iterable[str], classes: Mapping[str, type]) -> dict[str, str]:
    """What this process has under the keys of a `Reach`. `classes` are those that cannot be imported by name."""
    found = {}
    for key in keys:
        module, _, path = key.partition(":")
        *owners, name = path.split(".")
        try:
            owner = classes.get(key.rpartition(".")[0]) or functools.reduce(getattr, owners, import_module(module))
            found[key] = identity_of(vars(owner)[name])
        except (ImportError, AttributeError, KeyError):
            found[key] = "nothing"
    return found


def name_of_class(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def is_foreign(value: object) -> bool:
    """Whether `value` is code, or an object of a class, that no worker has."""
    function = _function_of(value)
    return not is_library(
        home_of(function) if function else (value if isinstance(value, type) else type(value)).__module__
    )


def home_of(function: FunctionType) -> str:
    """The module that defines it, whatever functools.wraps has copied."""
    return function.__globals__.get("__name__", "")


def _function_of(value: object) -> FunctionType | None:
    if type(value).__name__ == "_lru_cache_wrapper":
        return function_in(vars(value)["__wrapped__"])
    is_code = isinstance(value, (FunctionType, MethodType, functools.partial, staticmethod, classmethod))
    return function_in(value) if is_code else function_in(value.fget) if isinstance(value, property) else None


def _is_library_module(value: object) -> bool:
    return isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value and is_library(value.__name__)


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    strings = {each for each in code.co_consts if isinstance(each, str) and each.isidentifier()}
    stored = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
    return _Names(
        frozenset(code.co_names).union(strings, *(each.used for each in inner)),
        frozenset(strings).union(*(each.quoted for each in inner)),
        frozenset(stored).union(*(each.stored for each in inner)),
    )


@functools.lru_cache(maxsize=4096)
def _imports_in(code: CodeType) -> frozenset[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"}
    inner = (_imports_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(own).union({name.partition(".")[0] for name in own}, *inner)
