"""Keeping the workers in step with ComfyUI: its cancel button, its memory management and its user folder."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.model_management as mm
import folder_paths
import torch

from ...parallel import memory
from ...workers.caller import executors
from ...workers.caller.app_hooks import AppHooks, is_in_background, set_hooks
from . import caller_copy
from .loaded_files import watch_loaders

_ours = threading.local()  # `asking` is set while room is being made for the workers themselves
_loaded_with_a_proxy: weakref.WeakSet[Any] = weakref.WeakSet()


class ComfyHooks(AppHooks):
    how_to_isolate = "bypass the launcher to see whether the graph runs without it"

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
        shortfall = num_bytes + memory.reserve_bytes(device) - memory.free_bytes(device)
        if shortfall > 0:  # in ComfyUI's own terms, which on Windows leave out what the workers hold
            unload_idle_models(device, int(mm.get_free_memory(device)) + shortfall)

    def clusters_file(self) -> Path:
        return Path(folder_paths.get_user_directory(), "splitreel", "clusters.json")


def unload_idle_models(device: torch.device, num_bytes: int | None) -> None:
    """All but what the running node has loaded: unloading a proxy would undo its object patches in mid-run."""
    in_use = [entry for entry in _loaded() if entry.model in _loaded_with_a_proxy]
    _without_evicting_workers(mm.free_memory, 1e30 if num_bytes is None else num_bytes, device, keep_loaded=in_use)
    mm.soft_empty_cache()


def install() -> None:
    """ComfyUI has no hook for unloading, so three of its functions are wrapped. Each still does all that it did."""
    set_hooks(ComfyHooks())
    watch_loaders()
    free_memory, load_models_gpu, unload_all_models = mm.free_memory, mm.load_models_gpu, mm.unload_all_models

    @functools.wraps(free_memory)
    def free_memory_on_workers_too(memory_required: float, device: Any, *args: Any, **kwargs: Any) -> Any:
        unloaded = free_memory(memory_required, device, *args, **kwargs)
        if not getattr(_ours, "asking", False) and (gpu := _gpu_of(device)) is not None:
            executors.free_gpu(gpu, int(memory_required), short=lambda: memory.free_bytes(device) < memory_required)
        return unloaded

    @functools.wraps(load_models_gpu)
    def load_models(models: Any, *args: Any, **kwargs: Any) -> Any:
        models = list(models)
        caller_copy.prepare_for(models)
        _loaded_with_a_proxy.clear()
        if any(model.model_size() == 0 for model in models):
            _loaded_with_a_proxy.update(models)
        if all(model.model_size() == 0 for model in models):  # only proxies: the workers are about to be used
            return _without_evicting_workers(load_models_gpu, models, *args, **kwargs)
        return load_models_gpu(models, *args, **kwargs)

    @functools.wraps(unload_all_models)
    def unload_on_workers_too(*args: Any, **kwargs: Any) -> Any:
        executors.release_models()
        return unload_all_models(*args, **kwargs)

    mm.free_memory, mm.load_models_gpu = free_memory_on_workers_too, load_models
    mm.unload_all_models = unload_on_workers_too


def _loaded() -> list[Any]:
    return [entry for entry in mm.current_loaded_models if entry.model is not None]


def _gpu_of(device: Any) -> int | None:
    return (device.index or 0) if getattr(device, "type", None) == "cuda" else None


def _without_evicting_workers(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before, _ours.asking = getattr(_ours, "asking", False), True
    try:
        return function(*args, **kwargs)
    finally:
        _ours.asking = before
