"""LTX blocks that hold unknown code. It sees all tokens on every rank, and the stock layers that it calls split again.

A layer splits again only if it is called as its block would call it, and with no foreign code in its way. Otherwise it
runs on whole tensors too, which is slower and gives the same result.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from comfy.ldm.lightricks.av_model import CompressedTimestep
from comfy.ldm.modules import attention
from torch import nn

from ....models.guard import Glance
from ....parallel.hooks import replaced
from ...worker.patches import Patches, PatchFailed, unknown_blocks
from ...worker.splitting import agree
from .split import Split, tokens_of

# A block's arguments that have a row for each video token, by the names of its forward and of a block patch.
_TIMESTEPS = ("timestep", "vec", "v_timestep", "v_cross_scale_shift_timestep", "v_cross_gate_timestep")
_POSITIONS = ("pe", "v_pe", "v_cross_pe")
# By layer: the arguments that its block gives it, with those that hold video tokens first.
_LAYERS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "ff": (("x",), ()),
    "attn1": (("x", "pe"), ("transformer_options",)),
    "attn2": (("x",), ("context", "transformer_options")),
    "audio_to_video_attn": (("x", "pe"), ("context", "k_pe", "transformer_options")),
    "video_to_audio_attn": (("context", "k_pe"), ("x", "pe", "transformer_options")),
}
_signature = functools.cache(inspect.signature)


class PartlyWhole(Split):
    """Timesteps and positions stay whole, and are cut at each block that splits."""

    def __init__(self, *args: Any, patches: Patches) -> None:
        super().__init__(*args, patches=patches)
        self._whole_blocks, self._with_unknown_parts = unknown_blocks(patches.sites), patches.unknown_modules()
        self._is_video_whole = True
        self._glance: Glance | None = None  # at the code of the block that is running
        self._options: dict[str, Any] = {}
        self._guide_mask: object = None

    @contextmanager
    def _wrapping_layers(self) -> Iterator[None]:
        with super()._wrapping_layers(), ExitStack() as stack:
            for index in self._whole_blocks:
                block = self._stock_blocks[index]
                layers = {getattr(block, name): name for name in _LAYERS if hasattr(block, name)}
                for module, name in [*layers.items(), (block, "")]:
                    if module not in self._with_unknown_parts:
                        again = partial(self._layer_again, name) if name else self._block_again
                        stack.enter_context(replaced(module, "forward", partial(again, module, module.forward)))
            for index, block in enumerate(self._stock_blocks):  # ahead of the hook that gathers its weights
                hook = partial(self._before_block, index)
                stack.enter_context(block.register_forward_pre_hook(hook, prepend=True))
            yield

    def _positions(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return prepare(*args, **kwargs)

    def _blocks(self, run: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        options = self._options = kwargs["transformer_options"]
        self._override = options.get("optimized_attention_override")
        self._guide_mask = self._take_guide_mask(kwargs.get("self_attention_mask"))
        theirs = options.get("patches_replace", {}).get("dit", {})
        keys = [("double_block", index) for index in range(len(self._stock_blocks))]
        options["patches_replace"] = {"dit": {key: partial(self._block, key[1], theirs.get(key)) for key in keys}}
        return self._with_video(run(x, *args, **kwargs), whole=False)

    def _block(self, index: int, patch: Any, arguments: dict[str, Any], extras: dict[str, Any]) -> Any:
        is_whole = index in self._whole_blocks
        arguments = arguments | {"img": self._with_video(arguments["img"], is_whole)}
        if is_whole:
            self._glance = Glance(self._stock_blocks[index], ("comfy",), [attention])
        else:
            arguments = self._cut(arguments)
        with replaced(self, "is_whole", is_whole):
            output = patch(arguments, extras) if patch else extras["original_block"](arguments)
        if is_whole:
            self._agree(f"the end of block {index}")
        return output

    def _with_video(self, x: Any, whole: bool) -> Any:
        """The stream between blocks, with all video tokens or with this rank's."""
        video, *audio = x if self._with_audio else [x]
        if whole != self._is_video_whole:
            if not whole and video.shape[1] != self._num_tokens:
                raise PatchFailed("it changes the number of tokens")
            video = self._attention.gather(video) if whole else self._of_video(video).clone()
            self._is_video_whole = whole
        return (video, *audio) if self._with_audio else video

    def _cut(self, arguments: dict[str, Any]) -> dict[str, Any]:
        cut = {name: tokens_of(arguments[name], self._own) for name in _POSITIONS if name in arguments}
        for name in arguments.keys() & set(_TIMESTEPS):
            value = arguments[name]
            cut[name] = self._of_samples(value) if isinstance(value, CompressedTimestep) else self._of_video(value)
        return arguments | cut | {"self_attention_mask": None}

    def _before_block(self, index: int, *_: object) -> None:
        if self.is_whole:
            self._agree(f"block {index}")

    def _block_again(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_whole:
            return forward(*args, **kwargs)
        arguments = _by_name(block, args, kwargs)
        video, *audio = arguments["x"] if self._with_audio else [arguments["x"]]
        has_usual_masks = arguments.get("self_attention_mask") is self._guide_mask and _is_one_row(
            arguments.get("attention_mask")
        )
        if not (has_usual_masks and self._may_split("a block", video, arguments)):
            return forward(*args, **kwargs)
        own = self._of_video(video).clone()
        with replaced(self, "is_whole", False):
            output = forward(**self._cut(arguments) | {"x": (own, *audio) if self._with_audio else own})
        # A stock block works in place, and the code around it may count on that.
        video.copy_(self._attention.gather(output[0] if self._with_audio else output))
        return (video, output[1]) if self._with_audio else video

    def _layer_again(
        self, name: str, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.is_whole:
            return forward(*args, **kwargs)
        arguments = _by_name(layer, args, kwargs)
        mask, (of_tokens, others) = arguments.pop("mask", None), _LAYERS[name]
        is_usual = arguments.keys() == {*of_tokens, *others} and (
            mask is self._guide_mask if name == "attn1" else mask is None or (name == "attn2" and _is_one_row(mask))
        )
        if not (is_usual and self._may_split(name, arguments[of_tokens[0]], arguments)):
            return forward(*args, **kwargs)
        arguments |= {each: tokens_of(arguments[each], self._own) for each in of_tokens}
        with replaced(self, "is_whole", False):
            output = forward(
                arguments.pop("x").contiguous(), **arguments, **({"mask": mask} if name == "attn2" else {})
            )
        return self._attention.gather(output) if "x" in of_tokens else output

    def _may_split(self, what: str, video: torch.Tensor, arguments: dict[str, Any]) -> bool:
        assert self._glance is not None
        override = arguments.get("transformer_options", self._options).get("optimized_attention_override")
        has_all_tokens = video.ndim == 3 and video.shape[1] == self._num_tokens
        if not has_all_tokens or override is not self._override or self._glance.has_changed():
            return False
        self._agree(f"{what} {tuple(video.shape)} {video.dtype}")
        return True

    def _agree(self, step: str) -> None:
        agree(self._attention.mesh.sequence, step)


def _by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of `module`'s stock forward, without those that are None."""
    _self, *bound = _signature(type(module).forward).bind(module, *args, **kwargs).arguments.items()
    return {name: value for name, value in bound if value is not None}


def _is_one_row(mask: Any) -> bool:
    """Whether a mask on the text is the same for every video token."""
    return mask is None or (isinstance(mask, torch.Tensor) and mask.ndim > 1 and mask.shape[-2] == 1)
