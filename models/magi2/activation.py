"""The clamped SwiGLU of every MLP and expert, computed in float32."""

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

logger = logging.getLogger("splitreel")

_LIMIT = 7.0
_SLOPE = 1.702
_KERNEL = f"""
template <typename T> T clamped_swiglu(T gate, T up) {{
    float g = float(gate), u = float(up);
    g = g > {_LIMIT}f ? {_LIMIT}f : g;
    u = u > {_LIMIT}f ? {_LIMIT}f : (u < -{_LIMIT}f ? -{_LIMIT}f : u);
    return T(g / (1.0f + ::expf(-{_SLOPE}f * g)) * (u + 1.0f));
}}
"""


def activate(gate: Tensor, up: Tensor) -> Tensor:
    return choose_activation(gate.device, gate.dtype)(gate, up) if gate.numel() else gate


def plain_activation(gate: Tensor, up: Tensor) -> Tensor:
    limited = gate.to(torch.float32, copy=True).clamp_(max=_LIMIT)
    result = (limited * _SLOPE).sigmoid_().mul_(limited)
    return result.mul_(limited.copy_(up).clamp_(-_LIMIT, _LIMIT).add_(1)).to(gate.dtype)


@functools.cache
def choose_activation(device: torch.device, dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor]:
    """One kernel on a GPU, where the plain form's ten passes move far more bytes than the experts' products do.

    PyTorch builds it with NVRTC, so it needs neither Triton nor a compiler. It is used only if it matches.
    """
    if device.type != "cuda" or not torch.cuda.is_available():
        return plain_activation
    probe = torch.linspace(-10, 10, 512, device=device).to(dtype)
    try:
        from torch.cuda.jiterator import _create_jit_fn

        fused = _create_jit_fn(_KERNEL)
        for gate, up in ((probe, -probe), (probe[0::2], probe[1::2])):
            torch.testing.assert_close(fused(gate, up), plain_activation(gate, up))
    except Exception as error:
        logger.warning("MAGI-2 runs its activation unfused on %s, which is slower: %s", device, error)
        return plain_activation
    return fused
