"""Starting a prompt's workers as it begins, so that they are ready when the text encoder is done."""

from __future__ import annotations

import contextlib
from typing import Any

import comfy.model_management as mm

from ...prompts.knowledge import LAUNCHER
from ...prompts.reading import links_into, setting_of
from ...workers.caller import ahead, executors
from ...workers.caller.config import ParallelConfig
from ..shared import installation

RUNNER = "comfyui.worker.runner:ComfyRunner"
ADAPTER = "comfyui.worker.adapter:ComfyAdapter"


def start_workers_of(prompt: dict[str, Any]) -> None:
    """Not when it is queued: an earlier prompt may then need every byte of the GPUs."""
    used = {link[0] for node in prompt.values() for link in links_into(node).values()}
    for node_id, node in prompt.items():
        devices, model = setting_of(prompt, node_id, "devices"), node["inputs"].get("model")
        if not (node["class_type"] == LAUNCHER and node_id in used and isinstance(devices, str)):
            continue
        is_pipeline = isinstance(model, list) and prompt.get(model[0], {}).get("class_type") == "SplitreelLoadPipeline"
        libraries = RUNNER, {"adapter": ADAPTER, "source": {"comfyui": installation.describe()}}
        with contextlib.suppress(ValueError):  # the launcher says what is wrong with its devices
            executor = executors.executor_for(ParallelConfig(devices).device_set())
            ahead.start_workers(executor, None if is_pipeline else libraries)


def busy_gpus() -> list[int]:
    """Those on which ComfyUI encodes text and images."""
    devices = (mm.get_torch_device(), mm.text_encoder_device(), mm.vae_device())
    return [device.index or 0 for device in devices if device.type == "cuda"]
