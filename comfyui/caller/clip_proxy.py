"""The CLIP that the launcher returns: a stock one whose encoder runs on the workers.

ComfyUI's own methods still tokenise, choose the layer, walk through hooks' schedules and pack the conditioning. Only
their one call of the encoder, `encode_token_weights`, crosses.
"""

from __future__ import annotations

import copy
import uuid
import weakref
from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any

import comfy.model_management as mm
import comfy.sd
import torch
from blake3 import blake3

from ...parallel.files import stamps_in
from ...parallel.hooks import replaced
from ...parallel.packet import NotPlainData, Packet, map_leaves, to_device
from ...prompts.knowledge import stage_of
from ...prompts.reading import links_into
from ...workers.caller.config import ParallelConfig
from ...workers.caller.errors import WorkerError
from ...workers.caller.model_handle import ModelHandle
from ..shared import text_encoders
from ..shared.ambient import ambient_state
from ..shared.text_placement import may_divide
from . import causes, loras, run_record
from .culprits import Cause
from .fallback import Fallback
from .loaded_files import changed_files, has_known_provenance, stamps_when_loaded
from .sameness import Sameness

_RUNNER = "comfyui.worker.text_encoder:TextEncoder"
_WORK = "Text encoding"
_STOCK_WAY = "Load it with Load CLIP or another of ComfyUI's loaders, or leave the launcher's clip input empty"
_VALUES_PER_IMAGE_TOKEN = 2048  # roughly, for an estimate of memory
_RESULTS_KEPT = 8
_METHODS = ("encode_token_weights", "set_clip_options", "reset_clip_options")  # that workers call

# By encoder, then by request, the least recently used first. A change of the model runs the launcher again, and so
# every node behind its clip, which without the launcher ComfyUI's cache would have answered.
_results: weakref.WeakKeyDictionary[Any, dict[bytes, Any]] = weakref.WeakKeyDictionary()


def launch_clip(clip: Any, parallel_config: ParallelConfig, fallback: Fallback | None = None) -> Any:
    """`clip` with its encoder on the workers wherever it can be. Nothing starts or loads before the first text."""
    fallback = fallback or Fallback()
    if not isinstance(clip, comfy.sd.CLIP):
        what = f"a {type(clip).__name__}, which is its pack's own type of text encoder"
        fallback.report(_WORK, [Cause(what, fix=_STOCK_WAY, loader_of="clip")])
        return clip
    if found := list(_own_changes(clip)):  # they are bound to `clip` itself, and would not follow into a clone
        return _unsplit(clip, found, fallback)
    launched = copy.copy(clip)
    launched.__class__, launched.dispatcher = LaunchedCLIP, EncoderDispatcher(clip, parallel_config, fallback)
    if fallback.mode == "error" and (found := launched.dispatcher.causes(launched)):
        fallback.stop_if_asked(_WORK, found)
    return launched


def _own_changes(clip: Any) -> Iterator[Cause]:
    if type(clip) not in (comfy.sd.CLIP, LaunchedCLIP):
        yield Cause(f"the class {type(clip).__name__}", type(clip), _STOCK_WAY)
    for name in vars(clip).keys() & vars(comfy.sd.CLIP).keys():
        yield Cause(f"a replaced clip.{name}", vars(clip)[name])


def _unsplit(clip: Any, found: list[Cause], fallback: Fallback) -> Any:
    """`clip` as it is, but for a notice with each text: the launcher itself does not run once cached."""
    fallback.stop_if_asked(_WORK, found)

    def announce(*args: Any, **kwargs: Any) -> Any:
        fallback.report(_WORK, found)
        return clip.tokenize(*args, **kwargs)

    twin = copy.copy(clip)
    twin.tokenize = announce
    return twin


class LaunchedCLIP(comfy.sd.CLIP):
    dispatcher: EncoderDispatcher

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        twin = super().clone(*args, **kwargs)
        twin.__class__, twin.dispatcher = LaunchedCLIP, self.dispatcher
        return twin

    def _dispatch(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.dispatcher.run(self, method, args, kwargs)

    encode_from_tokens = partialmethod(_dispatch, "encode_from_tokens")
    encode_from_tokens_scheduled = partialmethod(_dispatch, "encode_from_tokens_scheduled")
    generate = partialmethod(_dispatch, "generate")


class EncoderDispatcher:
    """Shared by a launched CLIP and its clones."""

    def __init__(self, clip: Any, parallel_config: ParallelConfig, fallback: Fallback) -> None:
        self._encoder, self._fallback = clip.cond_stage_model, fallback
        self._device_set = parallel_config.device_set()
        try:
            self._origin = text_encoders.describe(clip.patcher)
        except ValueError:  # a file has gone, which `causes` tells
            self._origin = None
        self.handle = ModelHandle(parallel_config, _RUNNER, self._origin, clip.patcher.model_size())
        self._sameness = Sameness(clip.patcher, self._encoder, "", self.handle, _METHODS)

    def causes(self, clip: Any) -> list[Cause]:
        """Why workers would not compute what this process would."""
        patcher = clip.patcher
        if changed := list(changed_files(stamps_in(self._origin) | stamps_when_loaded(patcher))):
            return changed
        if self._origin is None or not (patcher.model is clip.cond_stage_model is self._encoder):
            return [Cause("a text encoder that no stock loader gives", fix=_STOCK_WAY, loader_of="clip")]
        hooked = patcher.get_combined_hook_patches(patcher.forced_hooks)
        twice = "ComfyUI rounds the weight between the two. Apply both in the same way"
        return [
            *_own_changes(clip),
            *causes.in_patcher(patcher),
            *causes.in_weight_patches(patcher.patches | hooked),
            *(Cause(f"both a LoRA and a hook on {key}", fix=twice) for key in hooked.keys() & patcher.patches.keys()),
            *self._differences(patcher),
        ]

    def _differences(self, patcher: Any) -> Iterator[Cause]:
        """Between the encoder here and the one that a worker builds from its files."""
        for key in patcher.object_patches.keys() - {"manual_cast_dtype"}:
            yield Cause(f'the object patch "{key}"', patcher.object_patches[key])
        yield from causes.in_changes(self._sameness.look())

    def run(self, clip: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One of comfy.sd.CLIP's methods, with the encoder wherever that is best."""
        stock = object.__new__(comfy.sd.CLIP)
        vars(stock).update(vars(clip))
        call = getattr(comfy.sd.CLIP, method)
        found = self.causes(clip)
        try:
            request = _digest(
                [
                    method,
                    args,
                    kwargs,
                    clip.layer_idx,
                    str(clip.patcher.patches_uuid),
                    ambient_state(clip.patcher.load_device),
                ]
            )
        except NotPlainData as error:
            found.append(Cause(f"these tokens ({error})"))
        if found:
            if self._home_of(clip.patcher) is not None:
                self._fallback.report(_WORK, found)
            return call(stock, *args, **kwargs)
        has_hooks = clip.patcher.forced_hooks is not None or clip.apply_hooks_to_conds is not None
        results = {} if has_hooks else _results.setdefault(self._encoder, {})
        if request in results and not has_known_provenance(clip.patcher, "CLIP") and self._sameness.causes("CLIP"):
            results.clear()  # a node has changed the encoder since it gave them
        if request in results:
            result = results.pop(request)
        elif method == "generate" or self._is_better_here(clip.patcher):
            # ComfyUI writes text from CUDA graphs, which workers lack, and another card's rounding changes the words.
            result = call(stock, *args, **kwargs)
        elif found := self._sameness.causes("CLIP"):
            self._fallback.report(_WORK, found)
            return call(stock, *args, **kwargs)
        else:
            result = self._on_workers(stock, lambda: call(stock, *args, **kwargs))
        results[request] = result
        for old in list(results)[:-_RESULTS_KEPT]:
            del results[old]
        return map_leaves(result, lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf)

    def _home_of(self, patcher: Any) -> int | None:
        """The rank on the encoder's device. With none it disturbs nobody, and stays where the user has put it."""
        gpu = None if patcher.load_device.type == "cpu" else patcher.load_device.index or 0
        return next((rank for rank, device in enumerate(self._device_set.local) if device.gpu == gpu), None)

    def _is_better_here(self, patcher: Any) -> bool:
        executor = self.handle.executor
        if self._device_set.cluster or self._home_of(patcher) is None:  # other hosts need not have its files
            return True
        if may_divide(patcher.load_device, self.handle.parallel_config.weights):
            return False
        pool = executor.live_pool
        is_starting = bool(executor.ahead and executor.ahead[0].is_alive() and not (pool and pool.models))
        return is_starting or 2 * patcher.loaded_size() > patcher.model_size()  # as after a prompt enhancer

    def _on_workers(self, stock: Any, call: Callable[[], Any]) -> Any:
        remote = _RemoteEncoder(self.handle, stock.patcher, self._home_of(stock.patcher) or 0)
        try:
            with (
                replaced(stock, "cond_stage_model", remote),
                replaced(stock, "load_model", lambda *_, **__: stock.patcher),
                replaced(stock.patcher, "patch_hooks", remote.patch_hooks),
            ):
                return call()
        except WorkerError as error:
            if not error.out_of_memory:
                raise
        self.handle.executor.forget_error()
        self._fallback.report(_WORK, [Cause("this text, as they ran out of memory", fix="Use fewer or smaller images")])
        return call()


class _RemoteEncoder:
    """Stands in for a CLIP's `cond_stage_model` during one of its methods."""

    def __init__(self, handle: ModelHandle, patcher: Any, home: int) -> None:
        self._handle, self._patcher, self._home = handle, patcher, home
        self._hooks = patcher.forced_hooks
        self._options: list[dict[str, Any]] = []

    def reset_clip_options(self) -> None:
        self._options = []

    def set_clip_options(self, options: dict[str, Any]) -> None:
        self._options.append({name: value for name, value in options.items() if name != "execution_device"})

    def patch_hooks(self, hooks: Any) -> None:
        self._hooks = hooks

    def encode_token_weights(self, tokens: Any) -> Any:
        patcher = self._patcher
        hooked = patcher.get_combined_hook_patches(self._hooks)
        patches = loras.applied_by_stock(patcher.patches, patcher.model) | hooked
        version = uuid.uuid4().hex if hooked else str(patcher.patches_uuid) if patches else "none"
        is_dynamic = patcher.is_dynamic() and not patcher.hook_patches  # for hooks, ComfyUI loads the classic way
        dynamic = loras.dynamic_loading(patcher.model, patches, torch.float32) if is_dynamic else None
        version += " dynamic" * is_dynamic
        arguments = {
            "tokens": tokens,
            "num_tokens": _count(tokens),
            "num_texts": _texts_to_come(),
            "options": self._options,
            "home": self._home,
            "uses_bf16": mm.should_use_bf16(patcher.load_device),
            "settings": ambient_state(patcher.load_device),
            "loras": loras.for_sending(patches, patcher.force_cast_weights, version, dynamic),
            "lora_version": version,
        }
        output = next(each for each in self._handle.call("encode", arguments) if each is not None)
        return to_device(output, mm.intermediate_device())


def _texts_to_come() -> int:
    """The running prompt's text nodes that feed another node, and have no result yet."""
    if (run := run_record.running()) is None:
        return 1
    used = {source for node in run.prompt.values() for source, _ in links_into(node).values()} & run.prompt.keys()
    texts = [node_id for node_id in used if stage_of(run.prompt[node_id]) == "text encoder"]
    return sum("clip" in run.prompt[each]["inputs"] and run.outputs.get_local(each) is None for each in texts)


def _count(tokens: Any) -> int:
    """Each token is a tuple. An image in the place of one becomes many."""
    if isinstance(tokens, torch.Tensor):
        return tokens.numel() // _VALUES_PER_IMAGE_TOKEN
    items = tokens.values() if isinstance(tokens, dict) else tokens if isinstance(tokens, (list, tuple)) else ()
    return isinstance(tokens, tuple) + sum(map(_count, items))


def _digest(request: Any) -> bytes:
    packet = Packet(request)
    return blake3(packet.header + bytes(packet.payload)).digest()
