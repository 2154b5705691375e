"""Changing one object's behaviour for the length of a call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = name in vars(owner)
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before) if own else delattr(owner, name)


@contextmanager
def hooked(tables: Sequence[dict[Any, Any]], hooks: Sequence[Callable[..., None]]) -> Iterator[None]:
    """With one hook in each of these modules' tables. torch's handles would cost a deep model a millisecond a call."""
    key = RemovableHandle.next_id
    RemovableHandle.next_id += 1
    for table, hook in zip(tables, hooks, strict=True):
        table[key] = hook
    try:
        yield
    finally:
        for table in tables:
            table.pop(key, None)


def before_each(modules: Iterable[nn.Module], action: Callable[[], None]) -> AbstractContextManager[None]:
    tables = [module._forward_pre_hooks for module in modules]
    return hooked(tables, [lambda *_: action()] * len(tables))
