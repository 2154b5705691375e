"""What is split in ComfyUI's Wan models, applied from outside to one instance for one call.

A stock block or layer works on each token alone, but for self-attention, so it can be given a rank's own tokens.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules import attention
from comfy.ldm.wan import model as wan

from ....models.guard import Glance
from ....parallel.attention.chooser import Kernels
from ....parallel.attention.split import SplitAttention
from ....parallel.group import take
from ....parallel.hooks import replaced
from ....parallel.layout import Mesh
from ....parallel.packet import map_leaves
from ...worker.patches import Patches, unknown_blocks
from ...worker.splitting import agree, attending, wrapped

_BLOCKS = (wan.WanAttentionBlock, wan.VaceWanAttentionBlock)
_LAYERS = (wan.WanSelfAttention, wan.WanT2VCrossAttention, wan.WanI2VCrossAttention, wan.WanFeedForward)
_signature = functools.cache(inspect.signature)


class Split:
    """With `stays_split`, tokens are cut before the first block and joined after the head.

    Otherwise they are joined after each stock block, or each stock layer of another block. Whatever runs between those
    sees all tokens: a variant's audio or face layers, or unknown code.
    """

    def __init__(self, mesh: Mesh, kernels: Kernels, patches: Patches | None, stays_split: bool) -> None:
        self._patches, self._has_unknown = patches, bool(patches and unknown_blocks(patches.sites))
        self._group, self._stays_split = mesh.sequence, stays_split and not self._has_unknown
        self._attention_for = functools.cache(partial(SplitAttention, mesh, kernels=kernels))
        self._attention: Any = None
        self._is_cut = False  # the layers are being given this rank's tokens
        self._glances: dict[Any, Glance] = {}
        self._timesteps: tuple[Any, Any] = (None, None)  # by frame, and for this rank's tokens

    @contextmanager
    def applied(self, blocks: Sequence[Any], head: Any, options: dict[str, Any]) -> Iterator[None]:
        with_unknown_parts = self._patches.unknown_modules() if self._patches else set()
        with ExitStack() as stack:
            for index, block in enumerate(blocks):
                layer = block.self_attn
                stack.enter_context(wrapped(layer, "forward", partial(self._self_attention, layer)))
                for part in [block] if self._stays_split else [*block.children(), block]:
                    if type(part) in (*_BLOCKS, *_LAYERS) and part not in with_unknown_parts:
                        stack.enter_context(wrapped(part, "forward", partial(self._on_own_tokens, block, part)))
                if self._has_unknown:  # ahead of the hook that gathers its weights
                    hook = partial(self._agree, f"block {index}")
                    stack.enter_context(block.register_forward_pre_hook(hook, prepend=True))
            if self._stays_split:
                stack.enter_context(wrapped(head, "forward", self._head))
            if self._patches:
                stack.enter_context(self._patches.applied(options))
            by_block = options.get("patches_replace", {}).get("dit", {})
            if self._stays_split and ("double_block", 0) in by_block:
                by_block["double_block", 0] = partial(self._first_patch, by_block["double_block", 0])
            if self._has_unknown:
                self._override = options.get("optimized_attention_override")
                self._glances = {block: Glance(block, ("comfy",), [attention]) for block in blocks}
            yield
            self._agree("the end")

    def _first_patch(self, patch: Callable[..., Any], arguments: dict[str, Any], extras: Any) -> Any:
        """It may skip the block that would have cut the tokens."""
        self._attention = self._attention_for(arguments["pe"].shape[1])
        return patch(arguments | {"img": self._own(arguments["img"])}, extras)

    def _on_own_tokens(self, block: Any, part: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_cut:
            return forward(*args, **kwargs)
        _self, *bound = _signature(type(part).forward).bind(part, *args, **kwargs).arguments.items()
        arguments = dict(bound)
        arguments |= arguments.pop("kwargs", {})
        if self._has_unknown and not self._may_split(block, part, arguments):
            return forward(*args, **kwargs)
        self._attention = self._attention_for(arguments.get("freqs", arguments["x"]).shape[1])
        arguments |= {name: self._own(arguments[name]) for name in ("x", "c", "freqs") if name in arguments}
        if "e" in arguments and arguments["e"].ndim == 4:
            arguments["e"] = self._own_timesteps(arguments["e"])
        with replaced(self, "_is_cut", True):
            output = forward(**arguments)
        return output if self._stays_split else map_leaves(output, self._attention.gather)

    def _may_split(self, block: Any, part: Any, arguments: dict[str, Any]) -> bool:
        """Whether unknown code calls `part` as its block would, with no foreign code in its way."""
        x, options = arguments["x"], arguments.get("transformer_options", {})
        is_usual = x.ndim == 3 and self._group.size <= x.shape[1] == arguments.get("freqs", x).shape[1]
        override = options.get("optimized_attention_override")
        has_code = options.get("patches") or (override is not self._override and type(part) is not wan.WanFeedForward)
        if not is_usual or has_code or self._glances[block].has_changed():
            return False
        self._agree(f"{type(part).__name__} {tuple(x.shape)} {x.dtype}")
        return True

    def _self_attention(self, layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_cut:
            return attending(self._attention, forward, *args, **kwargs)
        return (self._patches.kernel_forwards if self._patches else {}).get(layer, forward)(*args, **kwargs)

    def _head(self, forward: Callable[..., Any], x: torch.Tensor, e: torch.Tensor) -> torch.Tensor:
        return self._attention.gather(forward(self._own(x), self._own_timesteps(e) if e.ndim == 3 else e))

    def _own(self, tensor: torch.Tensor) -> torch.Tensor:
        is_whole = tensor.shape[1] == self._attention.runs[-1].stop
        return take(tensor, 1, self._attention.own) if is_whole else tensor

    def _own_timesteps(self, e: torch.Tensor) -> torch.Tensor:
        """The model spreads a timestep for each frame over all tokens, which a part of them cannot do for itself."""
        if e.shape[1] > 1 and (self._timesteps[0] is not e or not self._stays_split):
            frames = torch.arange(e.shape[1], device=e.device)[None]
            by_token = wan.repeat_e(frames, e.new_empty(0, self._attention.runs[-1].stop))
            self._timesteps = e, e[:, self._own(by_token)[0]]
        return self._timesteps[1] if e.shape[1] > 1 else e

    def _agree(self, step: str, *_: object) -> None:
        if self._has_unknown:
            agree(self._group, step)
