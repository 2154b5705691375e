"""The attention function that ComfyUI chose, or that a node chose by name, as one of our kernels."""

from __future__ import annotations

import torch
from comfy.ldm.modules import attention

from ...parallel.attention.kernels import Kernel, Need, repeat_heads
from ...parallel.attention.partial import Partial


class ComfyKernel(Kernel):
    tolerance = 0.3  # the user may have chosen 8-bit attention

    def __init__(self, backend: str | None) -> None:
        self.function = attention.get_attention_function(backend or "optimized")
        self.name = f"ComfyUI's {self.function.__name__}"
        # About how much faster than the kernels that give log-sum-exp it is, so that auto does not give it up lightly.
        self.lead = 2.0 if any(word in self.function.__name__ for word in ("sage", "int8")) else 1.0

    def refusal(self, need: Need) -> str | None:
        return "it gives no log-sum-exp" if need.lse else "it has no soft cap" if need.softcap else None

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, lse: bool, softcap: float
    ) -> Partial:
        flat = [tensor.flatten(2) for tensor in (q, repeat_heads(k, q), repeat_heads(v, q))]
        options = {} if bias is None else {"mask": bias, "low_precision_attention": False}
        return Partial(self.function(*flat, q.shape[2], **options).reshape(q.shape), None)
