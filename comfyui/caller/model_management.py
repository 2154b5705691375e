"""Keeping the workers in step with ComfyUI: its cancel button, its memory management and its user folder."""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import comfy.model_management as mm
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from execution import PromptQueue
from server import PromptServer

from ...parallel import memory
from ...workers.caller import executors
from ...workers.caller.app_hooks import AppHooks, is_in_background, set_hooks
from . import audio_overlap, caller_copy, one_pass
from .loaded_files import watch_loaders

logger = logging.getLogger("splitreel")

_ours = threading.local()  # `asking` is set while room is being made for the workers themselves
_loaded_with_a_proxy: weakref.WeakSet[ModelPatcher] = weakref.WeakSet()


class ComfyHooks(AppHooks):
    how_to_isolate = "bypass the launcher to see whether the graph runs without it"
    how_to_measure_again = "press Measure again in the Splitreel panel, or POST /splitreel/measure"

    def expect_workers(self) -> None:
        with _harmless():
            _wrap_memory_functions()
        with _harmless():
            _wake_for_flags(PromptServer.instance.prompt_queue)
        with _harmless():
            audio_overlap.install()

    def meanwhile(self, num_bytes: int) -> None:
        audio_overlap.meanwhile(num_bytes)

    def check_interrupt(self) -> None:
        if not is_in_background():
            mm.throw_exception_if_processing_interrupted()

    def make_room(self, gpu: int, num_bytes: int | None) -> None:
        device = torch.device("cuda", gpu)
        # Only where ComfyUI holds something: asking about any other GPU would open a CUDA context on it.
        if not any(entry.device == device and entry.model_loaded_memory() for entry in _loaded()):
            return
        if num_bytes is None:
            unload_idle_models(device, None)
            return
        mm.soft_empty_cache()  # what this process has cached is of no use to the workers
        _unload_until_free(device, num_bytes + memory.reserve_bytes(device) + self.reserve_bytes())

    def reserve_bytes(self) -> int:
        """By --reserve-vram or its default, and by --vram-headroom."""
        return int(mm.extra_reserved_memory() + getattr(mm.args, "vram_headroom", 0) * 1024**3)

    def weights_for_auto(self) -> str:
        return "stream" if mm.args.novram else "auto"

    def speeds_file(self) -> Path:
        return self.clusters_file().with_name("speeds.json")

    def clusters_file(self) -> Path:
        return Path(folder_paths.get_user_directory(), "splitreel", "clusters.json")


def install() -> None:
    set_hooks(ComfyHooks())
    watch_loaders()


def unload_idle_models(device: torch.device, num_bytes: int | None, keep: Iterable[mm.LoadedModel] = ()) -> None:
    """All but what the running node has loaded: unloading a proxy would undo its object patches in mid-run."""
    in_use = [*keep, *(entry for entry in _loaded() if entry.model in _loaded_with_a_proxy)]
    _without_evicting_workers(mm.free_memory, 1e30 if num_bytes is None else num_bytes, device, keep_loaded=in_use)
    mm.soft_empty_cache()


def _unload_until_free(device: torch.device, num_bytes: int, keep: Iterable[mm.LoadedModel] = ()) -> None:
    shortfall = num_bytes - memory.free_bytes(device)
    if shortfall > 0:  # in ComfyUI's own terms, which on Windows leave out what the workers hold
        unload_idle_models(device, int(mm.get_free_memory(device)) + shortfall, keep)


def _wrap_memory_functions() -> None:
    """ComfyUI has no hook for unloading, so three of its functions are wrapped. Each still does all that it did."""
    free_memory, load_models_gpu, unload_all_models = mm.free_memory, mm.load_models_gpu, mm.unload_all_models

    @functools.wraps(free_memory)
    def free_memory_on_workers_too(*args: Any, **kwargs: Any) -> Any:
        unloaded = free_memory(*args, **kwargs)
        with _harmless():
            _free_on_workers(*args, **kwargs)
        return unloaded

    @functools.wraps(load_models_gpu)
    def load_models(models: Iterable[ModelPatcher], *args: Any, **kwargs: Any) -> Any:
        models, spares_workers = list(models), False
        with _harmless():
            caller_copy.release_for(models)
        caller_copy.restore_for(models)  # does nothing but for weights that we took away, and must not fail in silence
        with _harmless():
            are_proxies = [model.model_size() == 0 for model in models]
            _loaded_with_a_proxy.clear()
            _loaded_with_a_proxy.update(models if any(are_proxies) else ())
            spares_workers = all(are_proxies)  # as they are about to be used
        with ExitStack() as room:
            with _harmless():
                if one_pass.is_beside_workers(models):
                    room.enter_context(one_pass.room_for(models[0], *args, **kwargs))
                    spares_workers = True
            if spares_workers:
                return _without_evicting_workers(load_models_gpu, models, *args, **kwargs)
            return load_models_gpu(models, *args, **kwargs)

    @functools.wraps(unload_all_models)
    def unload_on_workers_too(*args: Any, **kwargs: Any) -> Any:
        with _harmless():
            executors.release_models()
        return unload_all_models(*args, **kwargs)

    mm.free_memory, mm.load_models_gpu = free_memory_on_workers_too, load_models
    mm.unload_all_models = unload_on_workers_too


def _free_on_workers(
    memory_required: float, device: torch.device | None, keep_loaded: Iterable[mm.LoadedModel] = (), *_: Any, **__: Any
) -> None:
    """After ComfyUI's `free_memory`, with its arguments."""
    if getattr(_ours, "asking", False) or device is None or device.type != "cuda":
        return
    gpu, required = device.index or 0, int(memory_required)
    # ComfyUI's idle models go first. It may have left them: dynamic VRAM evicts them only later, on demand, and on
    # Windows it does not see what the workers hold.
    if executors.holds_models(gpu):
        _unload_until_free(device, required, keep_loaded)
    executors.free_gpu(gpu, required, short=lambda: memory.free_bytes(device) < required)


def _wake_for_flags(queue: PromptQueue) -> None:
    """/free sets a flag and wakes the prompt thread, which misses that unless it is waiting, and then sleeps 1000 s."""
    get = queue.get

    @functools.wraps(get)
    def get_unless_flagged(timeout: float | None = None) -> Any:
        with queue.mutex:  # which `get` lets go of while it waits
            return get(0 if queue.flags else timeout)

    if hasattr(queue, "mutex") and hasattr(queue, "flags"):
        queue.get = get_unless_flagged


@contextmanager
def _harmless() -> Iterator[None]:
    """Around our part of one of ComfyUI's functions. A cancel is no Exception, and passes."""
    try:
        yield
    except Exception:
        logger.exception("Splitreel could not keep its workers' memory in step with ComfyUI, which goes on without")


def _loaded() -> list[mm.LoadedModel]:
    return [entry for entry in mm.current_loaded_models if entry.model is not None]


def _without_evicting_workers(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before, _ours.asking = getattr(_ours, "asking", False), True
    try:
        return function(*args, **kwargs)
    finally:
        _ours.asking = before
