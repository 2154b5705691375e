"""The parts of any of ComfyUI's text encoders, what they cost, and dividing their tokens between ranks.

Every rank runs the whole encoder. In a layer that treats each token by itself, and in attention's queries, a rank
computes only its own tokens and an all-gather joins them. So no knowledge of an encoder's own code is needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.ops
import torch
from comfy.text_encoders.llama import MLP
from comfy.text_encoders.t5 import T5LayerFF
from torch import nn

from ...parallel.group import Group, split_by_speed, take
from ...parallel.hooks import replaced
from ...parallel.weights.inventory import num_bytes

# Taken whole, so that their wide middle never crosses a link.
_FEED_FORWARD = (MLP, T5LayerFF)
_ELEMENT_SIZE = 4  # ComfyUI's encoders compute in float32, whatever their weights are


class TextLayers:
    def __init__(self, encoder: Any) -> None:
        lists = _outermost(encoder, lambda module: isinstance(module, nn.ModuleList))
        self.blocks: list[nn.Module] = [block for each in lists for block in each.children()]
        inside = {module for block in self.blocks for module in block.modules()}
        tables = {each.get_input_embeddings() for each in encoder.modules() if hasattr(each, "get_input_embeddings")}
        # Token tables and projections, by name. Each is used for a moment, and may be as large as several blocks.
        self.ends: dict[str, Any] = {
            name: module
            for name, module in encoder.named_modules()
            if module not in inside and (module in tables or _is_linear(module))
        }
        self._linears: list[Any] = [module for module in inside if _is_linear(module)]
        self._token_wise = [layer for block in self.blocks for layer in _outermost(block, _is_token_wise)]

    def flops(self, tokens: int) -> float:
        return 2.0 * tokens * sum(linear.in_features * linear.out_features for linear in self._linears)

    def gathers(self, tokens: int) -> tuple[int, int]:
        """How many a divided pass makes, and their bytes in all."""
        widths = [_output_width(layer) for layer in self._token_wise] + [_output_width(block) for block in self.blocks]
        return len(widths), _ELEMENT_SIZE * tokens * sum(widths)

    def working_bytes(self, tokens: int, end_element_size: int) -> int:
        """Beside the blocks' weights. Some encoders keep every block's output, and then join them."""
        widest = max((linear.out_features for linear in self._linears), default=0)
        activations = _ELEMENT_SIZE * tokens * (4 * widest + 2 * sum(map(_output_width, self.blocks)))
        cast = max((_cast_bytes(linear, _ELEMENT_SIZE) for linear in self._linears), default=0)
        ends = [end for end in self.ends.values() if getattr(end, "weight", None) is not None]
        return max([activations + cast, *(num_bytes(end.weight) + _cast_bytes(end, end_element_size) for end in ends)])

    @contextmanager
    def divided(self, group: Group, speeds: Sequence[float]) -> Iterator[None]:
        """Around a pass that all ranks of `group` make with the same inputs."""
        shares = partial(split_by_speed, speeds=speeds, least=1)
        with ExitStack() as stack:
            for layer in self._token_wise:
                stack.enter_context(replaced(layer, "forward", partial(_on_own_tokens, group, shares, layer.forward)))
            attend = partial(_on_own_queries, group, shares, comfy.ops.scaled_dot_product_attention)
            stack.enter_context(replaced(comfy.ops, "scaled_dot_product_attention", attend))
            yield


_Shares = Callable[[int], list[range]]


def _on_own_tokens(group: Group, shares: _Shares, forward: Callable[..., Any], x: torch.Tensor) -> Any:
    """Without a batch axis, rows may be those that a router chose, and unlike cards may choose unalike."""
    if x.ndim < 3 or x.shape[-2] < group.size:
        return forward(x)
    runs = shares(x.shape[-2])
    return group.all_gather(forward(take(x, -2, runs[group.rank])), -2, list(map(len, runs)), "text")


def _on_own_queries(
    group: Group, shares: _Shares, attend: Callable[..., Any], q: torch.Tensor, *args: Any, **options: Any
) -> Any:
    if len(args) > 2 or options.get("is_causal") or q.shape[-2] < group.size:
        return attend(q, *args, **options)
    runs, mask = shares(q.shape[-2]), options.get("attn_mask")
    if mask is not None and mask.shape[-2] > 1:
        options["attn_mask"] = take(mask, -2, runs[group.rank])
    return group.all_gather(attend(take(q, -2, runs[group.rank]), *args, **options), -2, list(map(len, runs)), "text")


def _outermost(module: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if is_wanted(child) else _outermost(child, is_wanted)


def _is_linear(module: nn.Module) -> bool:
    """ComfyUI's quantised one is no nn.Linear."""
    return isinstance(module, comfy.ops.CastWeightBiasOp) and type(module).__name__ == "Linear"


def _is_token_wise(module: nn.Module) -> bool:
    return _is_linear(module) or type(module) in _FEED_FORWARD


def _output_width(module: nn.Module) -> int:
    linears: list[Any] = list(filter(_is_linear, module.modules()))
    return int(linears[-1].out_features) if linears else 0


def _cast_bytes(layer: Any, element_size: int) -> int:
    """Of the copy of its weight that a layer makes while it computes."""
    weight = getattr(layer, "weight", None)
    if weight is None or (weight.dtype.itemsize > 1 and not _is_linear(layer)):  # a table casts only the rows it gives
        return 0
    wanted: int = weight.numel() * element_size
    return 0 if num_bytes(weight) == wanted else wanted
