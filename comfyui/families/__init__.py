"""One folder for each family of models. No code outside a folder names it."""

from __future__ import annotations

import importlib
from functools import cache
from pathlib import Path
from types import ModuleType


@cache
def modules(name: str) -> list[ModuleType]:
    """The file `name`, such as "transformer", of every family that has one."""
    files = sorted(Path(__file__).parent.glob(f"*/{name}.py"))
    return [importlib.import_module(f".{file.parent.name}.{name}", __name__) for file in files]
