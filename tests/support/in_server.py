"""Functions for `ComfyServer.call`, and what they share. They run inside ComfyUI."""

import os
from pathlib import Path

import comfy.sd
import folder_paths
import torch

from splitreel.workers.caller import executors, kept_speeds
from splitreel.workers.caller.config import ParallelConfig
from support.ltx_files import FILES

_kept = {}


def write_models():
    from support.tiny_checkpoints import write_all

    write_all(Path(folder_paths.models_dir))


def doubt_speeds(doubt):
    """What steps show from now on, whatever they took. tests/core/test_kept_speeds.py tests the real verdicts."""
    kept_speeds.doubt_from_steps = lambda paces: doubt
    kept_speeds.doubt_from_start = lambda kept, now: None


def load_model(name, dtype=None):
    """A tiny MODEL through the functions behind the stock loaders."""
    path, options = str(Path(folder_paths.models_dir, FILES[name])), {"dtype": dtype} if dtype else {}
    if FILES[name].startswith("checkpoints"):
        return comfy.sd.load_checkpoint_guess_config(path, False, False, model_options=options)[0]
    return comfy.sd.load_diffusion_model(path, options)


def tensors_of(value):
    """Every tensor in a node's output: a latent, nested or not, images, audio, or a list of such."""
    if isinstance(value, dict):
        return tensors_of(value["samples"] if "samples" in value else value["waveform"])
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in (value.unbind() if hasattr(value, "unbind") else value) for tensor in tensors_of(item)]


def difference(a, b):
    """The largest absolute error and the relative error of `a` against `b`."""
    a, b = tensors_of(a), tensors_of(b)
    assert [(t.shape, t.dtype) for t in a] == [(t.shape, t.dtype) for t in b]
    assert all(t.isfinite().all() and t.float().std() > 0 for t in a + b)
    pairs = [(x.double(), y.double()) for x, y in zip(a, b, strict=True)]
    return {
        "absolute": max((x - y).abs().max().item() for x, y in pairs),
        "relative": max(((x - y).norm() / y.norm()).item() for x, y in pairs),
    }


def status(devices):
    return executors.executor_for(ParallelConfig(devices).device_set()).status()


def set_variable(name, value):
    os.environ[name] = value


def keep(a, name):
    _kept[name] = a


def keep_as(name, new_name):
    _kept[new_name] = _kept.pop(name)


def compare_kept(first, second):
    return difference(_kept[first], _kept[second])


def noise_image(frames):
    return torch.rand(frames, 64, 96, 3, generator=torch.Generator().manual_seed(frames))
