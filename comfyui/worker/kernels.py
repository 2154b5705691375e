"""ComfyUI's kernels: its attention function as one of ours, and the scratch memory of its linear layers."""

from __future__ import annotations

from typing import Any

import comfy.quant_ops
import torch
from comfy.cli_args import args
from comfy.ldm.modules import attention

from ...parallel.attention.kernels import Kernel, Need, Sage, repeat_heads
from ...parallel.attention.partial import Partial
from .gguf_layers import GgufLinear

_GGUF_BYTES_PER_VALUE = 12  # the steps of dequantising, and then a LoRA's update
_INT8_CHUNK_BYTES = 1 << 28  # of a product that comfy-kitchen's plain int8 path scales at once


class ComfyKernel(Kernel):
    tolerance = 0.3  # the user may have chosen 8-bit attention

    def __init__(self, backend: str | None, patch: str | None = None) -> None:
        """`patch` names another pack's attention, which takes the place of `function` in each call that brings it."""
        self.function = attention.get_attention_function(backend or "optimized")
        self.name = patch or f"ComfyUI's {self.function.__name__}"
        is_chosen = backend or patch or args.use_pytorch_cross_attention
        self.is_default = self.function is attention.attention_pytorch and not is_chosen
        is_sage = self.function is attention.attention_sage and not patch
        self._with_lse = Sage(attention.sageattn) if is_sage else None
        # About how much faster than the kernels that give log-sum-exp it is, so that auto does not give it up lightly.
        is_8_bit = any(word in self.name for word in ("sage", "int8"))
        self.lead = 2.0 if is_8_bit and not (self._with_lse and self._with_lse.gives_lse) else 1.0

    def refusal(self, need: Need) -> str | None:
        if need.lse and self._with_lse:
            return self._with_lse.refusal(need)
        return "it gives no log-sum-exp" if need.lse else "it has no soft cap" if need.softcap else None

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, lse: bool, softcap: float
    ) -> Partial:
        if lse and self._with_lse:
            return self._with_lse(q, k, v, bias, lse, softcap)
        flat = [tensor.flatten(2) for tensor in (q, repeat_heads(k, q), repeat_heads(v, q))]
        options = {} if bias is None else {"mask": bias, "low_precision_attention": False}
        return Partial(self.function(*flat, q.shape[2], **options).reshape(q.shape), None)


def linear_scratch_bytes(layer: Any, tokens: int, element_size: int, device: torch.device) -> int:
    """What a product with the model's widest `layer` takes for a moment, beside its input and output."""
    values = layer.in_features * layer.out_features
    if isinstance(layer, GgufLinear):
        return values * _GGUF_BYTES_PER_VALUE
    is_quantised = getattr(layer, "layout_type", None) is not None
    if getattr(layer, "_full_precision_mm", False) or (layer.comfy_cast_weights and not is_quantised):
        return values * element_size  # the weight, cast
    if getattr(layer, "quant_format", None) != "int8_tensorwise" or has_fused_int8(device):
        return 0
    # The product in int32 and again in pieces, a few float32 chunks of it, and the transposed weight.
    product = tokens * max(layer.in_features, layer.out_features)
    return product * (4 + element_size) + 4 * min(4 * product, _INT8_CHUNK_BYTES) + values


def has_fused_int8(device: torch.device) -> bool:
    """ComfyUI turns comfy-kitchen's CUDA kernels off under a torch built for CUDA 12."""
    return device.type == "cuda" and any(map(comfy.quant_ops.ck.registry.is_available, ("cuda", "triton", "hip")))
