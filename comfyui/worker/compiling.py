"""torch.compile for a worker's blocks, where a node has asked for it. Exchanges and patches stay outside the graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any, TypedDict

import torch
from torch import nn

from ...parallel.hooks import replaced

_wrapped_forwards: dict[nn.Module, Callable[..., Any]] = {}


class CompileOptions(TypedDict):
    backend: str
    mode: str | None
    dynamic: bool | None


def options_of(patcher: Any) -> CompileOptions | None:
    """What ComfyUI's and KJNodes' compile nodes have noted on a MODEL. `fullgraph` cannot hold around an exchange."""
    asked = patcher.model_options.get("torch_compile_kwargs")
    if not asked or not isinstance(asked.get("backend"), str):
        return None
    return CompileOptions(backend=asked["backend"], mode=asked.get("mode"), dynamic=asked.get("dynamic"))


@contextmanager
def compiled(blocks: Sequence[nn.Module], options: CompileOptions) -> Iterator[None]:
    """All blocks share one compiled forward. Should compiling fail, they run as they are."""
    with torch._dynamo.config.patch(suppress_errors=True), ExitStack() as stack:
        for block in blocks:
            forward = _compile(type(block).forward, **options)
            stack.enter_context(replaced(block, "forward", MethodType(forward, block)))
        yield


@contextmanager
def outside_graphs(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Hide the layers' wrappers behind one function. They are made anew for each call, which would recompile."""
    with ExitStack() as stack:
        stack.callback(_wrapped_forwards.clear)
        for block in blocks:
            for layer in block.modules():
                if layer is not block and "forward" in vars(layer):
                    _wrapped_forwards[layer] = layer.forward
                    stack.enter_context(replaced(layer, "forward", MethodType(_call_wrapped, layer)))
        yield


@functools.cache
def _compile(forward: Any, **options: Any) -> Callable[..., Any]:
    return torch.compile(forward, **options)


@torch.compiler.disable
def _call_wrapped(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _wrapped_forwards[layer](*args, **kwargs)
