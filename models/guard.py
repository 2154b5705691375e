"""Finding code that others have put into a model. Workers build the model afresh, so it would be missing there."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from types import FunctionType

from torch import nn


@dataclass(frozen=True)
class Change:
    what: str  # such as "a hook on decoder.conv_in"
    path: str  # of the module or the method
    code: object  # the foreign function or class

    def __str__(self) -> str:
        return f"{self.what} ({name_of(self.code)})"


def find_changes(root: nn.Module, name: str, stock: Collection[str]) -> Iterator[Change]:
    """Hooks, foreign classes and replaced methods in `root`. `stock` names the packages that it was built from."""
    seen: set[type] = set()
    for path, module in root.named_modules(prefix=name):
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            yield Change(f"a hook on {path}", path, hook)
        yield from replaced_methods(module, path)
        # diffusers keeps an attention's code in its processor, which is no module.
        for kind in (type(module), type(vars(module).get("processor", module))):
            for each in kind.__mro__[:-1] if kind not in seen else ():
                yield from _class_changes(each, path, stock) if each not in seen else ()
                seen.add(each)


def replaced_methods(owner: object, path: str) -> Iterator[Change]:
    """Methods of `owner`'s class that the instance hides. One that was merely put back is no change."""
    for name, value in vars(owner).items():
        if callable(value) and inspect.isfunction(original := getattr(type(owner), name, None)):
            is_own = getattr(value, "__func__", None) is original and getattr(value, "__self__", None) is owner
            if not is_own:
                yield Change(f"a replaced {path}.{name}", f"{path}.{name}", value)


def name_of(code: object) -> str:
    function = function_in(code)
    return function.__code__.co_name if function else getattr(code, "__qualname__", type(code).__qualname__)


def function_in(code: object) -> FunctionType | None:
    """The function behind a method or a partial. Its code and globals are true, whatever functools.wraps has copied."""
    while inner := code.func if isinstance(code, partial) else getattr(code, "__func__", None):
        code = inner
    return code if isinstance(code, FunctionType) else None


def _class_changes(kind: type, path: str, stock: Collection[str]) -> Iterator[Change]:
    package = kind.__module__.partition(".")[0]
    if package not in stock and package not in ("abc", "typing", "huggingface_hub"):
        yield Change(f"a foreign class as {path}", path, kind)
    elif package in stock and kind is not nn.Module:
        for name, value in vars(kind).items():
            function = function_in(value) if not name.startswith("__") else None
            if function and function.__globals__["__name__"].partition(".")[0] not in (*stock, "contextlib"):
                yield Change(f"a replaced {kind.__name__}.{name}", f"{path}.{name}", function)
