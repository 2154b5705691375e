"""Run inside ComfyUI by the test nodes. `a` and `b` are linked inputs."""

import gc

import psutil
import torch
from safetensors.torch import save_file

from splitreel.workers.caller import executors


def same(a):
    return a


def family(a):
    return a.family


def counts(a):
    return {name: sum(pool[name] for pool in executors.status()) for name in ("calls", "loads")}


def save(a, b, path):
    save_file({"frames": a.contiguous(), "sound": b["waveform"].contiguous()}, path)


def bytes_of_weights(a, b):
    """In any module of diffusers or transformers in this process, and the pipeline's files that it has mapped."""
    modules = [
        thing
        for thing in gc.get_objects()
        if issubclass(type(thing), torch.nn.Module)
        and type(thing).__module__.startswith(("diffusers.", "transformers."))
    ]
    assert modules
    weights = [weight for module in modules for weight in module.parameters() if not weight.is_meta]
    maps = psutil.Process().memory_maps()
    return {
        "parameters": sum(weight.nbytes for weight in weights),
        "mapped": [entry.path for entry in maps if entry.path.startswith(str(a._path))],
    }
