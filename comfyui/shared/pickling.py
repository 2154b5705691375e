"""Pickling other packs' code by value, so that a worker imports no pack and runs none of its start-up code.

A function travels with its closure and the globals that it uses, as they are at that moment. The network's modules and
all tensors stay out of the pickle, and the worker puts in its own. cloudpickle does not serve here: it gives each
closure cells of its own, so two functions would stop sharing a variable.
"""

from __future__ import annotations

import abc
import dis
import functools
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...parallel.imports import import_module

# Names one object at both ends: its place in the pickle's memo, or its persistent id.
Key = int | tuple[Any, ...]

_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_MADE_WITH_A_CLASS = ("__dict__", "__weakref__", "__slots__", "_abc_impl")
_ONLY_FOR_INTROSPECTION = ("__annotations__", "__annotate_func__", "__dataclass_fields__", "__dataclass_params__")


class Unsendable(Exception):
    """The message says what the code holds or does that cannot cross between processes."""


@dataclass(frozen=True)
class Pickled:
    data: bytes
    tensors: list[torch.Tensor]
    objects: dict[Key, Any]


def dumps(value: object, paths: Mapping[nn.Module, str]) -> Pickled:
    """`paths` names the modules of which the receiver has its own."""
    file = io.BytesIO()
    pickler = _Pickler(file, paths)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise Unsendable(str(error)) from error
    return Pickled(file.getvalue(), pickler.tensors, dict(pickler.memo.copy().values()) | pickler.outside)


def loads(data: bytes, resolve: Callable[..., Any]) -> tuple[Any, dict[Key, Any]]:
    """The value, and every object in it by its key. `data` must come from this process's parent.

    `resolve` is given ("module", path), ("forward", path), ("tensor", index, on_device) or ("device",).
    """
    outside: dict[Key, Any] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            if key[0] == "maker":
                return _MAKERS[key[1]]
            if key[0] == "library globals":
                return vars(import_module(key[1]))
            if key not in outside:
                outside[key] = {"__name__": key[2]} if key[0] == "globals" else resolve(*key)
            return outside[key]

    unpickler = Unpickler(io.BytesIO(data))
    return unpickler.load(), unpickler.memo.copy() | outside


@functools.cache
def is_library(module_name: str) -> bool:
    """Whether a worker can import this module: it is Python's, an installed package's, or in ComfyUI's `comfy`."""
    package = module_name.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "comfy" or package in sys.stdlib_module_names or "-packages" in file


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, paths: Mapping[nn.Module, str]) -> None:
        super().__init__(file, protocol=4)
        self._paths = {id(vars(module)): path for module, path in paths.items()}  # a proxy has the same attributes
        self.tensors: list[torch.Tensor] = []
        self.outside: dict[Key, Any] = {}
        self._keys: dict[int, Key] = {id(maker): ("maker", name) for name, maker in _MAKERS.items()}

    def persistent_id(self, obj: Any) -> Key | None:
        if id(obj) in self._keys:
            return self._keys[id(obj)]
        if isinstance(obj, nn.Module) and id(vars(obj)) in self._paths:
            return self._leave_out(obj, "module", self._paths[id(vars(obj))])
        if isinstance(obj, types.MethodType) and isinstance(owner := obj.__self__, nn.Module):
            is_stock = id(vars(owner)) in self._paths and obj.__func__ is type(owner).forward
            return self._leave_out(obj, "forward", self._paths[id(vars(owner))]) if is_stock else None
        if type(obj) in (torch.Tensor, nn.Parameter):
            self.tensors.append(obj)
            on_device = obj.device.type != "cpu" or isinstance(obj, nn.Parameter)
            return self._leave_out(obj, "tensor", len(self.tensors) - 1, on_device)
        if isinstance(obj, torch.device) and obj.type != "cpu":
            return self._leave_out(obj, "device")
        return None

    def _leave_out(self, obj: object, *key: Any) -> Key:
        self.outside[key] = obj
        return key if key[0] in ("forward", "device") else self._keys.setdefault(id(obj), key)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, (ModelPatcher, BaseModel, torch.Tensor)):
            raise Unsendable(f"it holds a {type(obj).__name__}")
        if isinstance(obj, types.FunctionType):
            return self._reduce_function(obj)
        if isinstance(obj, type):
            return NotImplemented if is_library(obj.__module__) else _reduce_class(obj)
        if isinstance(obj, types.ModuleType):
            if not is_library(obj.__name__):
                raise Unsendable(f"it uses the module {obj.__name__.rpartition('.')[2]}")
            return import_module, (obj.__name__,)
        if isinstance(obj, types.CodeType):
            return _make_code, (marshal.dumps(obj),)
        if isinstance(obj, types.CellType):
            return _make_cell, (), cell_contents(obj), None, None, fill_cell
        if isinstance(obj, types.MethodType):
            return _make_method, (obj.__func__, obj.__self__)
        if isinstance(obj, (staticmethod, classmethod)):
            return type(obj), (obj.__func__,)
        if isinstance(obj, property):
            return property, (obj.fget, obj.fset, obj.fdel)
        if type(obj).__name__ == "JITFunction":  # a Triton kernel, which reads its annotations
            return _make_kernel, (obj.fn, obj.fn.__annotations__)
        return NotImplemented

    def _reduce_function(self, function: Any) -> Any:
        namespace = function.__globals__
        home = namespace.get("__name__", "")
        if home.startswith("torch._dynamo") and getattr(function, "_torchdynamo_disable", False):
            return torch.compiler.disable, (function._torchdynamo_orig_callable,)
        if is_library(home):
            if is_importable(function):
                return NotImplemented
            self._keys[id(namespace)], used = ("library globals", home), {}
        else:
            if id(namespace) not in self._keys:
                self._leave_out(namespace, "globals", len(self._keys), home)
            used = {name: namespace[name] for name in _global_names(function.__code__) if name in namespace}
        fields = {name: getattr(function, name) for name in ("__qualname__", "__defaults__", "__kwdefaults__")}
        arguments = (function.__code__, namespace, function.__closure__)
        return _make_function, arguments, (used, fields | vars(function)), None, None, _fill_function


def is_importable(code: Any) -> bool:
    """Whether a function or a class is what its own name finds in a library."""
    home = code.__module__ or ""
    found = functools.reduce(lambda o, n: getattr(o, n, None), code.__qualname__.split("."), sys.modules.get(home))
    return found is code and is_library(home)


def cell_contents(cell: types.CellType) -> list[Any]:
    return [] if cell == types.CellType() else [cell.cell_contents]


def fill_cell(cell: types.CellType, contents: list[Any]) -> None:
    for value in contents:
        cell.cell_contents = value


def _reduce_class(kind: type) -> Any:
    if type(kind) not in (type, abc.ABCMeta):
        raise Unsendable(f"it uses the class {kind.__name__}")
    members = {
        name: value
        for name, value in vars(kind).items()
        if name not in (*_MADE_WITH_A_CLASS, *_ONLY_FOR_INTROSPECTION)
        and not isinstance(value, types.MemberDescriptorType)
    }
    slots = {"__slots__": vars(kind)["__slots__"]} if "__slots__" in vars(kind) else {}
    return type(kind), (kind.__name__, kind.__bases__, slots), members, None, None, _fill_attributes


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname in _GLOBAL_OPERATIONS]
    inner = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in _global_names(each)]
    return tuple(dict.fromkeys([*own, *inner]))


@functools.lru_cache(maxsize=1024)  # the same object at every call, so that torch.compile recognises it
def _make_code(data: bytes) -> Any:
    return marshal.loads(data)


def _make_cell() -> types.CellType:
    return types.CellType()


def _make_method(function: Any, owner: object) -> types.MethodType:
    return types.MethodType(function, owner)


def _make_function(code: types.CodeType, namespace: dict[str, Any], closure: Any) -> types.FunctionType:
    namespace.setdefault("__builtins__", __builtins__)
    return types.FunctionType(code, namespace, closure=closure)


def _fill_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    function.__globals__.update(state[0])
    _fill_attributes(function, state[1])


def _fill_attributes(owner: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _make_kernel(function: Any, annotations: dict[str, Any]) -> Any:
    if function.__code__ not in _kernels:  # each one compiles at its first launch
        function.__annotations__ = annotations
        _kernels[function.__code__] = import_module("triton").jit(function)
    return _kernels[function.__code__]


_kernels: dict[types.CodeType, Any] = {}
# These go by name, because this package has another name in ComfyUI's process than in a worker.
_MAKERS: dict[str, Any] = {
    "code": _make_code,
    "cell": _make_cell,
    "fill cell": fill_cell,
    "method": _make_method,
    "function": _make_function,
    "fill function": _fill_function,
    "fill attributes": _fill_attributes,
    "kernel": _make_kernel,
}
