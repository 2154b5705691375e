"""Tools for splitting any of ComfyUI's networks from outside."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from ...parallel.group import Group
from ...parallel.hooks import replaced
from ..shared.installation import interface_changed
from .patches import PatchFailed


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Inside, the method `name` calls `wrapper(method, ...)`."""
    return replaced(owner, name, partial(wrapper, getattr(owner, name)))


def attending(
    attend: Callable[..., Any], forward: Callable[..., Any], *args: Any, may_skip: bool = False, **kwargs: Any
) -> torch.Tensor:
    """Run an attention layer with `attend(q, k, v)` on [batch, tokens, heads, dim] in place of its own kernel."""
    calls = 0

    def override(_stock: Any, q: Any, k: Any, v: Any, heads: int, mask: Any = None, **options: Any) -> Any:
        nonlocal calls
        calls += 1
        if mask is not None or q.ndim != 3 or options.get("scale") or options.get("skip_output_reshape"):
            raise interface_changed("attention is called with new arguments")
        return attend(*(tensor.unflatten(2, (heads, -1)) for tensor in (q, k, v))).flatten(2).contiguous()

    kwargs["transformer_options"] = {**kwargs.get("transformer_options", {}), "optimized_attention_override": override}
    out = forward(*args, **kwargs)
    if calls != 1 and not (calls == 0 and may_skip):
        raise interface_changed(f"an attention layer used the attention override {calls} times, not once")
    return out


def agree(group: Group, step: str) -> None:
    """Before any exchange that unknown code has led to. Ranks that went other ways all meet here, and all stop."""
    steps = group.share_numbers(zlib.crc32(step.encode()))
    if any(each != steps[0] for each in steps):
        raise PatchFailed("it takes other branches on other workers")
