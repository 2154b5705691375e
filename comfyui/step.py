"""The context of one split call of a network, and the attention operator that reads it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

import torch
from comfy.ldm.modules import attention as comfy_attention
from torch import Tensor, nn

from ..parallel.attention.chooser import Kernels
from ..parallel.attention.patterns import Pattern, full
from ..parallel.attention.ring import Ring
from ..parallel.attention.split import SplitAttention
from ..parallel.group import take
from ..parallel.layout import Mesh
from ..parallel.packet import map_leaves
from .shared.installation import interface_changed

T = TypeVar("T")
Forward = Callable[..., Tensor]


class Step:
    """All that changes from call to call. Wrappers are installed once, and find it in `Step.current`."""

    current: Step | None = None  # None while a network runs whole

    def __init__(self, mesh: Mesh, kernels: Kernels, batch_size: int, token_axis: int) -> None:
        self.mesh = mesh
        self.batch_size = batch_size
        self.token_axis = token_axis
        self.attention_for = functools.cache(functools.partial(SplitAttention, mesh, kernels=kernels))
        self.attention = self.attention_for(0)  # until the tokens have been counted
        self.pattern: Pattern = full  # of a self-attention layer that is given a mask
        self.relay: Ring | None = None  # of the self-attention layer that is running
        self.notes: dict[object, Any] = {}  # that a plan's functions keep for the rest of the call
        self.stock_attention = comfy_attention.optimized_attention
        self.is_whole = False  # the code that is running has all tokens
        self.whole_blocks: Container[int] = ()  # those with unknown code
        self.kernel_forwards: Mapping[nn.Module, Forward] = {}  # patches that only choose a layer's kernel

    @property
    def num_tokens(self) -> int:
        return self.attention.runs[-1].stop

    def count(self, num_tokens: int) -> None:
        """Deal out the tokens, unless that has been done."""
        if not self.num_tokens:
            self.attention = self.attention_for(num_tokens)

    def own(self, value: T) -> T:
        """`value` with this rank's tokens in place of each tensor that has all of them."""
        axis = self.token_axis

        def cut(leaf: object) -> object:
            if isinstance(leaf, Tensor) and leaf.ndim > axis and leaf.shape[axis] == self.num_tokens:
                return take(leaf, axis, self.attention.own)
            return leaf

        return map_leaves(value, cut)

    def own_samples(self, value: T) -> T:
        """`value` with this rank's samples in place of each tensor that has all of them."""

        def cut(leaf: object) -> object:
            if isinstance(leaf, Tensor) and leaf.ndim and len(leaf) == self.batch_size:
                return take(leaf, 0, self.mesh.samples(self.batch_size))
            return leaf

        return map_leaves(value, cut) if self.mesh.batch.size > 1 else value

    def gather(self, shard: Tensor) -> Tensor:
        return self.attention.gather(shard, self.token_axis)

    def self_attention(self, forward: Forward, /, *args: object, is_masked: bool = False, **kwargs: object) -> Tensor:
        """An attention layer on this rank's tokens, which see all ranks' tokens."""
        return self.attending(functools.partial(_attention, "masked" if is_masked else "self"), forward, args, kwargs)

    def replicated_attention(self, forward: Forward, /, *args: object, **kwargs: object) -> Tensor:
        """An attention layer whose queries every rank holds, and whose keys are this rank's tokens."""
        return self.attending(functools.partial(_attention, "replicated"), forward, args, kwargs)

    @property
    def is_attention_swapped(self) -> bool:
        """Some guiders swap ComfyUI's attention function, count its calls, and answer some with the values."""
        return comfy_attention.optimized_attention is not self.stock_attention

    def attending(self, attend: Forward, forward: Forward, args: tuple[object, ...], kwargs: dict[str, Any]) -> Tensor:
        """Run an attention layer with `attend(q, k, v)` on [batch, tokens, heads, dim] in place of its own kernel."""
        calls = []

        def override(
            _stock: object, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: object = None, **more: object
        ) -> Tensor:
            calls.append(heads)
            if mask is not None or more.get("scale") or more.get("skip_output_reshape"):
                raise interface_changed("attention is called with new arguments")
            qkv = [t.transpose(1, 2) if more.get("skip_reshape") else t.unflatten(2, (heads, -1)) for t in (q, k, v)]
            return attend(*qkv).flatten(2)

        options = {**kwargs.get("transformer_options", {}), "optimized_attention_override": override}
        output = forward(*args, **{**kwargs, "transformer_options": options})
        if len(calls) != 1 and (calls or not self.is_attention_swapped):
            raise interface_changed(f"an attention layer used the attention override {len(calls)} times, not once")
        return output


def _attention(kind: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A compiler sees one operator. Eager steps skip the dispatcher, which costs time and hides the exchange."""
    return (_operator if torch.compiler.is_compiling() else _split_attention)(q, k, v, kind)


def _split_attention(q: Tensor, k: Tensor, v: Tensor, kind: str) -> Tensor:
    step = Step.current
    assert step is not None
    if torch.is_autocast_enabled(device := "cpu" if q.is_cpu else "cuda"):  # as torch's own attention does
        with torch.autocast(device, enabled=False):
            q, k, v = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (q, k, v))
            return _split_attention(q, k, v, kind)
    if kind == "replicated":
        return step.attention.replicated(q, k, v).contiguous()
    return step.attention(q, k, v, step.pattern if kind == "masked" else full, relay=step.relay).contiguous()


_operator = torch.library.custom_op("splitreel::attention", _split_attention, mutates_args=())
_operator.register_fake(lambda q, k, v, kind: q.new_empty(q.shape))
