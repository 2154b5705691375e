"""Applies a family's plan to a network, once, and runs calls of it on one rank.

Code that we do not know sees all tokens: they are gathered before its block. The stock parts that it calls split again,
if they are called as their block would call them and with no foreign code in their way. Otherwise they run on whole
tensors too, which is slower and gives the same result.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ...parallel.attention.chooser import Kernels
from ...parallel.group import take
from ...parallel.hooks import replaced
from ...parallel.layout import Mesh
from ..family import Arguments, Family, Output, Part, Wrapper, streams
from ..shared.description import Description, Glance
from ..shared.patch_sites import OUTSIDE_BLOCKS, PatchFailed
from ..shared.reach import Reach
from ..step import Forward, Step
from .patches import CodePatches

_OVERRIDE = "optimized_attention_override"


class Splitter:
    def __init__(self, family: Family) -> None:
        self.family = family
        self._plan = plan = family.plan()
        self.compile: Callable[[Forward], Forward] | None = None  # for the forward of a block's class
        # Of the present call:
        self._override: object = None
        self._with_unknown_parts: set[nn.Module] = set()
        self._glance: Glance | None = None  # at the code of the block with unknown code that is running
        self._shards: dict[int, tuple[object, object]] = {}  # arguments that blocks share, and their shards
        for module, part in plan.parts.items():
            vars(module).update(forward=MethodType(_forward, module), splitreel_part=part, splitreel_splitter=self)
        for owner, name, wrapper in plan.wrappers:
            vars(owner)[name] = partial(_outside_blocks, wrapper, getattr(owner, name))
        for index, block in enumerate(family.all_blocks):  # ahead of the hook that fetches its weights
            block.register_forward_pre_hook(partial(self._enter_block, index), with_kwargs=True, prepend=True)

    @functools.cached_property
    def _reach(self) -> Reach:
        return Reach(type(module) for part in self._plan.parts for module in part.modules())

    def run(self, arguments: Arguments, mesh: Mesh, kernels: Kernels, patches: CodePatches | None = None) -> Output:
        """The network's output for this rank's samples."""
        step = Step(mesh, kernels, len(streams(arguments["x"])[0]), self._plan.token_axis)
        step.is_whole = self.family.is_variant
        with ExitStack() as stack:
            stack.enter_context(replaced(Step, "current", step))
            stack.callback(self._shards.clear)
            if patches:
                stack.enter_context(self._with_patches(step, patches, arguments["transformer_options"]))
            self._override = arguments["transformer_options"].get(_OVERRIDE)
            return self.family.forward(arguments, step)

    @contextmanager
    def _with_patches(self, step: Step, patches: CodePatches, options: dict[str, Any]) -> Iterator[None]:
        step.whole_blocks, step.kernel_forwards = patches.unknown_blocks, patches.kernel_forwards
        with patches.applied(options), ExitStack() as stack:
            stack.enter_context(replaced(self, "_with_unknown_parts", patches.unknown_modules()))
            for layer, name in patches.mask_options.items():
                if layer in self._plan.parts:
                    stack.enter_context(replaced(layer, "forward", partial(_with_own_rows, step, name, layer.forward)))
            by_block = options.setdefault("patches_replace", {}).setdefault("dit", {})
            for index in {*patches.unknown_blocks, *(index for _, index in by_block)} - {OUTSIDE_BLOCKS}:
                key = "double_block", index
                by_block[key] = partial(self._patched_block, step, index, by_block.get(key, _original_block))
            if OUTSIDE_BLOCKS in patches.unknown_blocks:
                step.is_whole, blocks = True, nn.ModuleList(self.family.all_blocks)
                stack.enter_context(replaced(self, "_glance", Description(blocks, reach=self._reach).glance))
            yield
            self._agree("the end")

    def _enter_block(
        self, index: int, block: nn.Module, args: tuple[object, ...], kwargs: Arguments
    ) -> tuple[tuple[object, ...], Arguments] | None:
        step = Step.current
        if step is None or step.is_whole:
            self._agree(f"block {index}")
            return None
        part, positional = self._plan.parts[block], _by_name(block, args)
        arguments = positional | kwargs
        # A copy is contiguous, so the first block shares the others' compiled graph.
        arguments[part.stream] = _own_stream(step, arguments[part.stream], copy=True)
        for name, cut in part.followers.items():
            if (whole := arguments.get(name)) is not None:
                if id(whole) not in self._shards:
                    self._shards[id(whole)] = whole, cut(step, whole)
                arguments[name] = self._shards[id(whole)][1]
        return tuple(arguments.pop(name) for name in positional), arguments

    def _patched_block(
        self, step: Step, index: int, patch: Callable[..., Arguments], arguments: Arguments, extras: object
    ) -> Arguments:
        """A known patch gets this rank's tokens, even if it then skips its block. An unknown one gets all."""
        block, was_whole = self.family.blocks[index], step.is_whole
        own = partial(_own_stream, step, copy=self._plan.parts.get(block, Part()).works_in_place)
        if index not in step.whole_blocks:
            return patch(arguments if step.is_whole else arguments | {"img": own(arguments["img"])}, extras)
        if not was_whole:
            arguments = arguments | {"img": _whole_stream(step, arguments["img"])}
        glance = Description(block, reach=self._reach).glance
        with replaced(step, "is_whole", True), replaced(self, "_glance", glance):
            output = patch(arguments, extras)
            self._agree(f"the end of block {index}")
        self._shards.clear()  # it may have written to them
        if was_whole:
            return output
        if streams(output["img"])[0].shape[step.token_axis] != step.num_tokens:
            raise PatchFailed("it changes the number of tokens")
        order = self.family.all_blocks
        stays_whole = index + 1 in step.whole_blocks and order[order.index(block) + 1] is self.family.blocks[index + 1]
        return output if stays_whole else output | {"img": own(output["img"])}

    def split_again(self, step: Step, module: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> object:
        """A part that is called with all tokens."""
        part = self._plan.parts[module]
        arguments = _by_name(module, args) | kwargs
        if not self._may_split(step, module, arguments.get(part.stream), arguments):
            return step.kernel_forwards.get(module, self.stock_forward(module))(*args, **kwargs)
        whole = streams(arguments[part.stream])[0]
        attention = step.attention_for(whole.shape[step.token_axis])
        with replaced(step, "attention", attention), replaced(step, "is_whole", False):
            arguments[part.stream] = _own_stream(step, arguments[part.stream], part.works_in_place)
            arguments |= {
                name: cut(step, arguments[name])
                for name, cut in part.followers.items()
                if arguments.get(name) is not None
            }
            output = _forward(module, **arguments)
            results = streams(output)
            for index in part.outputs:
                results[index] = step.gather(results[index])
        if part.works_in_place:  # the code around it may count on that
            results[0] = whole.copy_(results[0])
        return results[0] if isinstance(output, Tensor) else tuple(results)

    def _may_split(self, step: Step, module: nn.Module, stream: Output | None, arguments: Arguments) -> bool:
        if stream is None or module in self._with_unknown_parts:
            return False
        tokens, options = streams(stream)[0], arguments.get("transformer_options")
        count = tokens.shape[step.token_axis] if tokens.ndim == step.token_axis + 2 else 0
        has_all = count == step.num_tokens if step.num_tokens else count >= step.mesh.sequence.size
        has_code = options is not None and (options.get("patches") or options.get(_OVERRIDE) is not self._override)
        if not has_all or has_code or not self._plan.parts[module].accepts(step, arguments):
            return False
        if self._glance and self._glance.has_changed():
            return False
        self._agree(f"{type(module).__name__} {tuple(tokens.shape)} {tokens.dtype}")
        return True

    def stock_forward(self, module: nn.Module) -> Forward:
        forward = type(module).forward
        return MethodType(
            self.compile(forward) if self.compile and self._plan.parts[module].is_block else forward, module
        )

    def _agree(self, place: str) -> None:
        """Before any exchange that unknown code has led to. Ranks that went other ways all meet here, and all stop."""
        if self._glance and Step.current:
            places = Step.current.mesh.sequence.share_numbers(zlib.crc32(place.encode()))
            if any(each != places[0] for each in places):
                raise PatchFailed("it takes other branches on other workers")


def _forward(module: Any, /, *args: object, **kwargs: object) -> Any:
    """Of every part. It is one function, so that all blocks share a compiled graph."""
    step, part = Step.current, module.splitreel_part
    if step is not None and step.is_whole:
        return module.splitreel_splitter.split_again(step, module, args, kwargs)
    if part.is_block:
        return module.splitreel_splitter.stock_forward(module)(*args, **kwargs)
    if step is None or part.attention is None:
        return type(module).forward(module, *args, **kwargs)
    return part.attention(step, partial(type(module).forward, module), *args, **kwargs)


def _outside_blocks(wrapper: Wrapper, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    step = Step.current
    return method(*args, **kwargs) if step is None or step.is_whole else wrapper(step, method, *args, **kwargs)


def _own_stream(step: Step, stream: Output, copy: bool) -> Output | tuple[Tensor, ...]:
    """What passes from block to block, with this rank's tokens."""
    tokens, *others = streams(stream)
    step.count(tokens.shape[step.token_axis])
    if (shard := step.own(tokens)).shape != tokens.shape:
        tokens = shard.clone(memory_format=torch.contiguous_format) if copy else shard
    return tokens if isinstance(stream, Tensor) else (tokens, *others)


def _whole_stream(step: Step, stream: Output) -> Output | tuple[Tensor, ...]:
    tokens, *others = streams(stream)
    step.count(tokens.shape[step.token_axis])
    if tokens.shape[step.token_axis] != step.num_tokens:
        tokens = step.gather(tokens)
    return tokens if isinstance(stream, Tensor) else (tokens, *others)


def _original_block(arguments: Arguments, extras: dict[str, Callable[..., Arguments]]) -> Arguments:
    return extras["original_block"](arguments)


def _with_own_rows(step: Step, name: str, forward: Forward, /, *args: object, **kwargs: Any) -> Tensor:
    """For a patch that masks the text by token position. It asks the option `name` for rows, and gets this rank's."""
    options = kwargs["transformer_options"]

    def own_rows(_num_queries: int, *more: object) -> Tensor | None:
        mask = options[name](step.num_tokens, *more)
        return None if mask is None else take(mask, -2, step.attention.own)

    if options.get(name) and not step.is_whole:
        kwargs["transformer_options"] = options | {name: own_rows}
    return forward(*args, **kwargs)


def _by_name(module: nn.Module, args: tuple[object, ...]) -> Arguments:
    code = type(module).forward.__code__
    return dict(zip(code.co_varnames[1 : code.co_argcount], args, strict=False))
