"""torch's ambient state: the switches that change what a model computes, though they are no part of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

Ambient = dict[str, Any]


class _Switch(NamedTuple):
    get: Callable[[], object]
    set: Callable[[Any], object]


def _switches() -> dict[str, _Switch]:
    """The older names of TF32's switches come first, as setting one of them sets the newer too."""
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    switches = {
        "default dtype": _Switch(torch.get_default_dtype, torch.set_default_dtype),
        "matmul precision": _Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "deterministic": _Switch(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "math reduction": _Switch(cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp),
    }
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        switches[f"{kernel} attention"] = _Switch(
            getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp")
        )
    reductions = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
    attributes = {
        "cuda.matmul": (cuda.matmul, ("allow_fp16_accumulation", *reductions, "fp32_precision")),
        "cudnn": (cudnn, ("enabled", "benchmark", "deterministic", "allow_tf32")),
        "cudnn.conv": (getattr(cudnn, "conv", None), ("fp32_precision",)),
        "mkldnn": (mkldnn, ("enabled",)),
    }
    for path, (owner, names) in attributes.items():
        switches |= {
            f"{path}.{name}": _Switch(partial(getattr, owner, name), partial(setattr, owner, name)) for name in names
        }
    return switches


_SWITCHES = _switches()


def ambient_state(device: torch.device) -> Ambient:
    """As a model on `device` would find it."""
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    return _read() | {"autocast": autocast}


def ambient_code() -> list[object]:
    """What sees every operation or every module's call, and is no plain data."""
    hooks = (torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks)
    modes = [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    return [*modes, *(hook for each in hooks for hook in each.values())]


@contextlib.contextmanager
def ambient_applied(state: Ambient, device: torch.device) -> Iterator[None]:
    """On a worker, around a call."""
    before = _read()
    is_other = any(state.get(name, value) != value for name, value in before.items())
    try:
        _write(state) if is_other else None
        with torch.autocast(device.type, state["autocast"]) if state["autocast"] else contextlib.nullcontext():
            yield
    finally:
        _write(before) if is_other else None


def _read() -> Ambient:
    state = {}
    for name, switch in _SWITCHES.items():
        # This torch lacks it, or refuses an older name once the newer has been set.
        with contextlib.suppress(AttributeError, RuntimeError):
            state[name] = switch.get()
    return state


def _write(state: Ambient) -> None:
    for name, switch in _SWITCHES.items():
        if name in state and _read().get(name) != state[name]:
            switch.set(state[name])
