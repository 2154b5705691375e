"""Making room in ComfyUI's process for a latent upscaler or an audio VAE, with the transformer left where it is.

ComfyUI asks for all of a model's weights, a tenth more, and at least 1.2 GB beside them. These models use each weight
once, so fetching it as it is needed costs no more than loading it would.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import comfy.model_management as mm
from comfy.model_patcher import ModelPatcher

from ...parallel import memory
from ...parallel.hooks import replaced
from ...workers.caller import executors


def is_audio_vae(module: object) -> bool:
    return type(module).__name__.endswith("AudioVAE")


def is_beside_workers(models: Sequence[ModelPatcher]) -> bool:
    """Whether `models` is one such model, bound for a card on which workers hold something."""
    if len(models) != 1 or models[0].load_device.type != "cuda":
        return False
    module, gpu = models[0].model, models[0].load_device.index or 0
    return (is_audio_vae(module) or type(module).__name__ == "LatentUpsampler") and executors.holds_models(gpu)


@contextmanager
def room_for(
    model: ModelPatcher, memory_required: float = 0, *_: Any, force_full_load: bool = False, **__: Any
) -> Iterator[None]:
    """Around `load_models_gpu`, with its arguments. Workers must not be asked for more inside."""
    device, weights = model.load_device, model.model_size() - model.loaded_size()
    own = [entry for entry in mm.current_loaded_models if entry.model is model]
    mm.free_memory(memory_required + (weights if force_full_load else 0), device, own)
    # Left to itself, ComfyUI would load them all on Windows, where it does not see what the workers hold.
    may_load = force_full_load or memory.free_bytes(device) >= memory_required + weights
    with nullcontext() if may_load else replaced(mm, "vram_state", mm.VRAMState.NO_VRAM):
        yield
