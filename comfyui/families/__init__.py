"""One folder for each family of models. No code outside a folder names it."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from types import ModuleType

from ...parallel.imports import import_module


@cache
def modules(name: str) -> list[ModuleType]:
    """The file `name`, such as "transformer", of every family that has one."""
    files = sorted(file for folder in __path__ for file in Path(folder).glob(f"*/{name}.py"))
    return [import_module(f".{file.parent.name}.{name}", __name__) for file in files]
