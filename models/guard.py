"""Finding code that others have put into a model. Workers build the model afresh, so it would be missing there."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from weakref import WeakKeyDictionary

from torch import nn

# Stock classes take base classes and decorators from these.
_HELPER_PACKAGES = ("abc", "contextlib", "typing", "huggingface_hub")
_methods_by_class: WeakKeyDictionary[type, frozenset[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Change:
    what: str  # such as "a hook on decoder.conv_in"
    path: str  # of the module or the method
    code: object  # the foreign function or class
    is_on_instance: bool = False  # an attribute that hides a method, as an object patch would

    def __str__(self) -> str:
        return f"{self.what} ({name_of(self.code)})"


def find_changes(root: nn.Module, name: str, stock: Collection[str]) -> Iterator[Change]:
    """Hooks, foreign classes and replaced methods in `root`. `stock` names the packages that it was built from."""
    seen: set[type] = set()
    for path, module in root.named_modules(prefix=name):
        if is_compiled(module):  # it computes what the module inside it does, and that comes next
            continue
        yield from _instance_changes(module, path)
        # diffusers keeps an attention's code in its processor, which is no module.
        for kind in (type(module), type(vars(module).get("processor", module))):
            for each in kind.__mro__[:-1] if kind not in seen else ():
                yield from _class_changes(each, path, stock) if each not in seen else ()
                seen.add(each)


def is_compiled(module: object) -> bool:
    """Whether `module` is torch.compile's shell around another."""
    return type(module).__name__ == "OptimizedModule" and type(module).__module__.startswith("torch.")


def replaced_methods(owner: object, path: str) -> Iterator[Change]:
    """Methods of `owner`'s class that the instance hides. One that was merely put back is no change."""
    for name in sorted(_hidden_methods(owner)):
        value, original = vars(owner)[name], getattr(type(owner), name)
        is_own = getattr(value, "__func__", None) is original and getattr(value, "__self__", None) is owner
        if callable(value) and not is_own:
            yield Change(f"a replaced {path}.{name}", f"{path}.{name}", value, is_on_instance=True)


def name_of(code: object) -> str:
    function = function_in(code)
    return function.__code__.co_name if function else getattr(code, "__qualname__", type(code).__qualname__)


def function_in(code: object) -> FunctionType | None:
    """The function behind a method or a partial. Its code and globals are true, whatever functools.wraps has copied."""
    while inner := code.func if isinstance(code, partial) else getattr(code, "__func__", None):
        code = inner
    return code if isinstance(code, FunctionType) else None


def _instance_changes(module: nn.Module, path: str) -> Iterator[Change]:
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        yield Change(f"a hook on {path}", path, hook)
    yield from replaced_methods(module, path)


def _class_changes(kind: type, path: str, stock: Collection[str]) -> Iterator[Change]:
    package = kind.__module__.partition(".")[0]
    if package not in stock and package not in _HELPER_PACKAGES:
        yield Change(f"a foreign class as {path}", path, kind)
    elif package in stock and kind is not nn.Module:
        for name in vars(kind):
            function = function_in(vars(kind).get(name)) if not name.startswith("__") else None
            if function and function.__globals__["__name__"].partition(".")[0] not in (*stock, *_HELPER_PACKAGES):
                yield Change(f"a replaced {kind.__name__}.{name}", f"{path}.{name}", function)


def _hidden_methods(owner: object) -> set[str]:
    """The names of its class's methods that `owner` has attributes for."""
    kind = type(owner)
    if kind not in _methods_by_class:
        _methods_by_class[kind] = frozenset(name for name in dir(kind) if inspect.isfunction(getattr(kind, name, None)))
    return vars(owner).keys() & _methods_by_class[kind]
