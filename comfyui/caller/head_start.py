"""Starting a prompt's workers as it begins, so that they are ready when the text encoder is done."""

from __future__ import annotations

import contextlib
from typing import Any

import comfy.model_management as mm

from ...workers.caller import ahead, executors
from ...workers.caller.config import ParallelConfig
from ..shared import installation

RUNNER = "comfyui.worker.runner:ComfyRunner"
ADAPTER = "comfyui.worker.adapter:ComfyAdapter"


def start_workers_of(prompt: dict[str, Any]) -> None:
    """Not when it is queued: an earlier prompt may then need every byte of the GPUs."""
    links = [value for node in prompt.values() for value in node["inputs"].values() if isinstance(value, list)]
    for node_id, node in prompt.items():
        devices, model = node["inputs"].get("devices"), node["inputs"].get("model")
        is_used = node["class_type"] == "SplitreelLauncher" and any(link[:1] == [node_id] for link in links)
        if not (is_used and isinstance(devices, str)):
            continue
        is_pipeline = isinstance(model, list) and prompt[model[0]]["class_type"] == "SplitreelLoadPipeline"
        libraries = RUNNER, {"adapter": ADAPTER, "source": {"comfyui": installation.describe()}}
        with contextlib.suppress(ValueError):  # the launcher says what is wrong with its devices
            executor = executors.executor_for(ParallelConfig(devices).device_set())
            ahead.start_workers(executor, None if is_pipeline else libraries)


def busy_gpus() -> list[int]:
    """Those on which ComfyUI encodes text and images."""
    devices = (mm.get_torch_device(), mm.text_encoder_device(), mm.vae_device())
    return [device.index or 0 for device in devices if device.type == "cuda"]
