"""Attention on what one rank holds. Tensors are [batch, tokens, heads, dim]; K and V may have fewer heads than Q."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F

from ..imports import import_module
from .partial import Partial

_HALF = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Need:
    """What a call asks of a kernel."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    bias: bool = False
    lse: bool = False
    softcap: bool = False


class Kernel:
    name: str
    # How far from the reference a healthy kernel may be, where that is more than the dtype explains.
    tolerance = 0.0
    # A preferred kernel that is only some program's default gives way to those that were measured.
    is_default = False

    def refusal(self, need: Need) -> str | None:
        """Why this kernel cannot serve `need`, or None."""
        return None

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, lse: bool, softcap: float
    ) -> Partial:
        """Nothing is empty. `bias` is finite and broadcasts to [batch, heads, queries, keys]. Softcap 0 is none."""
        raise NotImplementedError


class Reference(Kernel):
    """The definition, in float32, holding every score at once."""

    name = "reference"

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, lse: bool, softcap: float
    ) -> Partial:
        k, v = repeat_heads(k, q), repeat_heads(v, q)
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * q.shape[-1] ** -0.5
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if bias is not None:
            scores = scores + bias
        out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.float())
        return Partial(out.to(q.dtype), scores.logsumexp(-1).transpose(1, 2) if lse else None)


class Chunked(Reference):
    """The last resort: the definition on a few queries at a time, so that memory stays bounded."""

    name = "chunked"
    scores_at_once = 1 << 24

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, lse: bool, softcap: float
    ) -> Partial:
        step = max(1, self.scores_at_once // (q.shape[0] * q.shape[2] * k.shape[1]))
        k, v = repeat_heads(k, q).float(), repeat_heads(v, q).float()
        parts = []
        for start in range(0, q.shape[1], step):
            rows = bias if bias is None or bias.shape[2] == 1 else bias[:, :, start : start + step]
            parts.append(super().__call__(q[:, start : start + step], k, v, rows, lse, softcap))
        sums = [part.lse for part in parts if part.lse is not None]
        return Partial(torch.cat([part.out for part in parts], 1), torch.cat(sums, 1) if sums else None)


class TorchFused(Kernel):
    """torch's fused operators. The public function hides log-sum-exp, so that comes from the operators behind it."""

    name = "torch"

    def refusal(self, need: Need) -> str | None:
        return "it has no soft cap" if need.softcap else None

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, lse: bool, softcap: float
    ) -> Partial:
        q, k, v = (t.transpose(1, 2) for t in (q, repeat_heads(k, q), repeat_heads(v, q)))
        bias = None if bias is None else bias.to(q.dtype)
        if not lse:
            return Partial(F.scaled_dot_product_attention(q, k, v, attn_mask=bias).transpose(1, 2), None)
        aten = torch.ops.aten
        if q.is_cpu:
            out, sums = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)
        elif bias is None and _torch_has_flash(q, k, v):
            out, sums = aten._scaled_dot_product_flash_attention(q, k, v)[:2]
        else:
            if bias is not None:  # this operator wants every dimension, and rows that start on a multiple of 16
                bias = F.pad(bias, (0, -k.shape[2] % 16))[..., : k.shape[2]].expand(*q.shape[:3], k.shape[2])
            out, sums = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)[:2]
        return Partial(out.transpose(1, 2), sums[:, :, : q.shape[2]].transpose(1, 2).float())


class Cudnn(Kernel):
    """cuDNN's attention, which ships with torch. It gives a ring log-sum-exp without a compiled package."""

    name = "cudnn"

    def refusal(self, need: Need) -> str | None:
        if need.device.type != "cuda" or torch.version.hip:
            return "it needs a GPU" if need.device.type != "cuda" else "it needs CUDA"
        if need.bias or need.softcap:
            return "it takes no bias" if need.bias else "it has no soft cap"
        probe = torch.empty(1, 1, 128, need.head_dim, dtype=need.dtype, device=need.device)
        return None if _cudnn_takes(probe, probe, probe) else "it does not support this GPU, dtype or head size"

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, lse: bool, softcap: float
    ) -> Partial:
        heads_first = [t.transpose(1, 2) for t in (q, repeat_heads(k, q), repeat_heads(v, q))]
        if not _cudnn_takes(*heads_first):  # such as a single key
            return TorchFused()(q, k, v, bias, lse, softcap)
        out, sums = torch.ops.aten._scaled_dot_product_cudnn_attention(*heads_first, None, lse)[:2]
        return Partial(out.transpose(1, 2), sums.reshape(out.shape[:3]).transpose(1, 2) if lse else None)


class FlashAttention(Kernel):
    """One generation of the optional flash-attn package."""

    def __init__(self, name: str, modules: Sequence[str], lse_flag: str, majors: range) -> None:
        """`modules` are its import paths, the newest first, and `majors` the compute capabilities that it runs on."""
        self.name, self._modules, self._lse_flag, self._majors = name, modules, lse_flag, majors

    def refusal(self, need: Need) -> str | None:
        if need.device.type != "cuda":
            return "it needs a GPU"
        if need.bias:
            return "it takes no bias"
        if need.dtype not in _HALF or need.head_dim > 256:
            return "it needs 16-bit heads of at most 256 channels"
        try:
            _ = self._function
        except Exception as error:  # a build for another torch fails with anything from OSError to RuntimeError
            return "it is not installed" if isinstance(error, ModuleNotFoundError) else f"it fails to load ({error})"
        if not torch.version.hip and torch.cuda.get_device_capability(need.device)[0] not in self._majors:
            return "it does not support this GPU"
        return self._why_no_lse(need) if need.lse else None

    def _why_no_lse(self, need: Need) -> str | None:
        """FlashAttention 3 first always returned log-sum-exp, then for a while never, and now does so on request."""
        probe = torch.zeros(1, 16, 1, need.head_dim, dtype=need.dtype, device=need.device)
        is_given = self._lse_options or isinstance(self._function(probe, probe, probe), tuple)
        return None if is_given else "this build gives no log-sum-exp"

    @cached_property
    def _lse_options(self) -> dict[str, bool]:
        return {self._lse_flag: True} if _has_parameter(self._function, self._lse_flag) else {}

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, lse: bool, softcap: float
    ) -> Partial:
        result = self._function(q, k, v, softcap=softcap, **(self._lse_options if lse else {}))
        out = result[0] if isinstance(result, tuple) else result
        return Partial(out, result[1][:, :, : q.shape[1]].transpose(1, 2).float() if lse else None)

    @cached_property
    def _function(self) -> Any:
        for module in self._modules:
            with suppress(ModuleNotFoundError):
                return import_module(module).flash_attn_func
        raise ModuleNotFoundError(self._modules[0])


class Sage(Kernel):
    """SageAttention, for its log-sum-exp. It computes in 8 bits, so it runs only where the user has chosen it."""

    name = "sage"
    tolerance = 0.3

    def __init__(self, sageattn: Callable[..., Any]) -> None:
        self._sageattn = sageattn

    @property
    def gives_lse(self) -> bool:
        return _has_parameter(self._sageattn, "return_lse")

    def refusal(self, need: Need) -> str | None:
        if need.bias or need.softcap:
            return "it takes no bias" if need.bias else "it has no soft cap"
        return None if self.gives_lse else "SageAttention gives log-sum-exp from version 2 on"

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, lse: bool, softcap: float
    ) -> Partial:
        out, sums = self._sageattn(q, k, v, tensor_layout="NHD", return_lse=True)
        return Partial(out, sums.transpose(1, 2).float() if lse else None)


# The exact kernels among which a measurement chooses, in the order that holds without one.
FUSED_KERNELS: tuple[Kernel, ...] = (
    FlashAttention(
        "flash3", ("flash_attn_3.flash_attn_interface", "flash_attn_interface"), "return_attn_probs", range(8, 10)
    ),
    FlashAttention("flash4", ("flash_attn.cute",), "return_lse", range(8, 13)),
    FlashAttention("flash2", ("flash_attn",), "return_attn_probs", range(8, 100)),
    Cudnn(),
    TorchFused(),
)
KERNELS = (*FUSED_KERNELS, Chunked(), Reference())  # the reference is chosen only by name


def repeat_heads(kv: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """Grouped K or V, with a head for each head of `q`."""
    return kv if kv.shape[2] == q.shape[2] else kv.repeat_interleave(q.shape[2] // kv.shape[2], dim=2)


@cache
def _has_parameter(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def _cudnn_takes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    cuda = torch.backends.cuda
    return bool(cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, False)))


def _torch_has_flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    if q.dtype not in _HALF or q.shape[-1] % 8 or not torch.cuda.is_available():
        return False
    cuda = torch.backends.cuda
    return bool(cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, False)))
