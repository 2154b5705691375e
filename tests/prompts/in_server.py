"""Nodes of odd packs, and other things that these tests run inside ComfyUI."""

import threading
from pathlib import Path

import folder_paths
import nodes
import torch

from splitreel.comfyui.caller import run_record
from splitreel.workers.caller import ahead, executors
from splitreel.workers.caller.config import ParallelConfig

_gate = threading.Event()


class OwnModel:
    """It has nothing of a patcher."""


def own_nodes(prefix, model_type):
    """A pack's loader and sampler, whose sockets are called `model_type`."""

    class Loader:
        RETURN_TYPES, FUNCTION = (model_type,), "run"
        INPUT_TYPES = staticmethod(lambda: {"required": {"name": ("STRING",)}})

        def run(self, name):
            return (OwnModel(),)

    class Sampler:
        RETURN_TYPES, FUNCTION = ("LATENT",), "run"
        INPUT_TYPES = staticmethod(lambda: {"required": {"model": (model_type,), "positive": ("CONDITIONING",)}})

        def run(self, model, positive):
            assert isinstance(model, OwnModel)
            return ({"samples": torch.ones(1, 128, 1, 2, 3)},)

    return {f"{prefix}Loader": Loader, f"{prefix}Sampler": Sampler}


def add_oddities():
    nodes.NODE_CLASS_MAPPINGS.update(own_nodes("OwnType", "OWN_MODEL") | own_nodes("FalseType", "MODEL"))
    for folder in ("vae", "diffusion_models"):
        Path(folder_paths.models_dir, folder, "ltx-cut-short.safetensors").write_bytes(b"cut")


def stall_the_start(devices):
    """Keep a pool's background thread where slow workers would, until `end_the_stall`."""
    executor = executors.executor_for(ParallelConfig(devices).device_set())
    _gate.clear()
    ahead.run(executor, lambda: _gate.wait(120), (), loads=False)


def end_the_stall():
    was_stalled = any(thread.name == "splitreel-ahead" for thread in threading.enumerate())
    _gate.set()
    return was_stalled


def break_the_record(is_broken):

    vars(run_record).setdefault("sound_times", run_record._times)
    run_record._times = None if is_broken else run_record.sound_times
