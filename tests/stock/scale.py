"""The scale model, and a text encoder's stand-in that takes its time. Runs inside ComfyUI."""

import time
from pathlib import Path

import comfy.sd
import folder_paths
import torch

from splitreel.benchmarks import ltx_files
from splitreel.benchmarks.scale import SCALE_MODEL
from support.in_server import status

PATH = Path(folder_paths.models_dir, "diffusion_models/scale.safetensors")


def write():
    ltx_files.write_transformer(PATH, "2.5", **SCALE_MODEL)


def slow_text(seconds):
    until, x = time.monotonic() + seconds, torch.randn(512, 512)
    while time.monotonic() < until:
        x @ x
    return [[torch.randn(1, 256, 1536, generator=torch.Generator().manual_seed(0)), {"frame_rate": 24.0}]]


def load_after(a):
    return comfy.sd.load_diffusion_model(str(PATH))


def once_the_pool_has(a, devices, models):
    """`a`, as soon as idle workers hold so many models. Nothing here asks them for anything."""
    deadline = time.monotonic() + 150
    while (pool := status(devices))["state"] != "idle" or pool["models"] < models:
        assert time.monotonic() < deadline, pool
        time.sleep(0.05)
    return a
