"""The latent upscaler and the audio VAE beside workers. Runs inside ComfyUI."""

import copy

import comfy.model_management as mm
import torch
from comfy_execution.utils import get_executing_context

from splitreel.comfyui.caller.culprits import running_prompt
from splitreel.parallel import memory
from splitreel.parallel.hooks import replaced
from splitreel.workers.caller import executors
from splitreel.workers.caller.config import ParallelConfig
from support import in_server

GPU, MB = torch.device("cuda", 0), 10**6
_decoded_in = []


def watch_sound(a):
    """The audio VAE `a`, but for a record of the node in which each decode happens."""
    vae = copy.copy(a)

    def process_output(sound):
        node = running_prompt().nodes[get_executing_context().node_id]
        _decoded_in.append(node["class_type"])
        return a.process_output(sound)

    vae.process_output = process_output
    return vae


def sound_decodes():
    """Since the last time that this was asked."""
    decodes, _decoded_in[:] = list(_decoded_in), []
    return decodes


def keep_both(a, b, name):
    in_server.keep([a, b], name)


def load_beside_workers(a, free, needs, sees_workers):
    """Load a model that has 1000 MB of weights and `needs` so many to work in, on a card with so many `free`.

    Returns the megabytes that workers were asked to have free, and whether ComfyUI was about to bring the weights.
    """
    patcher, asked, allowed = getattr(a, "patcher", a).clone(), [], []
    patcher.load_device, patcher.size = GPU, 1000 * MB
    patcher.partially_load = lambda _device, extra_memory, **_: allowed.append(extra_memory)
    patcher.loaded_size = lambda: 0

    def free_gpu(_gpu, num_bytes, short):
        asked.extend([num_bytes // MB] * short())

    def as_comfyui_sees_it(_device=None, torch_free_too=False):
        seen = free * MB if sees_workers else 24000 * MB
        return (seen, 0) if torch_free_too else seen

    executors.executor_for(ParallelConfig("cpu:2").device_set())
    with (
        replaced(executors, "holds_models", lambda gpu: True),
        replaced(executors, "free_gpu", free_gpu),
        replaced(memory, "free_bytes", lambda device: free * MB),
        replaced(mm, "get_free_memory", as_comfyui_sees_it),
        replaced(mm, "vram_state", mm.VRAMState.NORMAL_VRAM),
        replaced(mm, "current_loaded_models", []),
    ):
        mm.load_models_gpu([patcher], memory_required=needs * MB, force_full_load=getattr(a, "disable_offload", False))
    return [asked, allowed[0] >= 1000 * MB]
