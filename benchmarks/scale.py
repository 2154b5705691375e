"""The official two-stage job on the scale model, with and without the launcher.

At a quarter of the width, the tokens and the text, LTX-2.5 keeps the released model's proportions and runs on a CPU.
On GPUs the model has its released width and the job its usual size, with a few blocks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..comfyui.shared import installation
from .decode import conv_blocks, on_gpu
from .harness import Contender, Row, Settings, race

SCALE_MODEL = {
    "num_layers": 3,
    "num_attention_heads": 32,
    "attention_head_dim": 32,
    "cross_attention_dim": 1024,
    "audio_num_attention_heads": 32,
    "audio_attention_head_dim": 16,
    "audio_cross_attention_dim": 512,
    "connector_num_attention_heads": 32,
    "connector_attention_head_dim": 32,
    "audio_connector_attention_head_dim": 16,
}


@dataclass(frozen=True)
class Job:
    sizes: tuple[tuple[int, int, int], tuple[int, int, int]]  # of the two stages
    text_tokens: int
    audio_tokens: int


_ON_GPU = Job(((640, 352, 121), (1280, 704, 121)), 1024, 126)
_ON_CPU = Job(((352, 160, 121), (640, 352, 121)), 256, 32)
_TINY = Job(((64, 64, 9), (128, 64, 9)), 8, 4)


def job_for(settings: Settings) -> Job:
    return settings.pick(_ON_GPU, _ON_CPU, _TINY)


def model_sizes(settings: Settings) -> dict[str, Any]:
    """What differs from the tiny model. ComfyUI must have been started."""
    from ..comfyui.families.ltx.tiny import FULL_SIZE

    if settings.tiny:
        return {}
    return FULL_SIZE | {"num_layers": 4, "connector_num_layers": 1} if on_gpu(settings) else SCALE_MODEL


def run(settings: Settings) -> list[Row]:
    found = installation.find_installation()
    assert found is not None
    installation.start(found.root, settings.device, {"use_pytorch_cross_attention": True})
    from ..comfyui.caller.model_proxy import launch_model
    from ..comfyui.caller.vae_proxy import launch_vae
    from . import ltx_files, ltx_sampling

    job, parallel_config = job_for(settings), settings.parallel_config()
    stock = ltx_sampling.load(settings.folder, **model_sizes(settings))
    stock_vae = ltx_files.convolutional(settings.folder, *conv_blocks(settings))
    launched, launched_vae = launch_model(stock, parallel_config), launch_vae(stock_vae, parallel_config)
    sample = partial(ltx_sampling.sample, cfg=1.0, text_tokens=job.text_tokens, audio_tokens=job.audio_tokens)
    width, height, frames = job.sizes[1]
    grid = (frames + 7) // 8, height // 32, width // 32

    def both_stages(model: Any, vae: Any) -> Any:
        """The latent upscaler does not run on the workers, so plain interpolation stands in for it."""
        video, audio = sample(model, job.sizes[0], steps=8)
        start = [torch.nn.functional.interpolate(video, grid), audio]
        return vae.decode(sample(model, job.sizes[1], steps=3, start=start)[0])

    def first_stage(model: Any, _vae: Any) -> Any:
        return sample(model, job.sizes[0], steps=4)

    def second_stage(model: Any, _vae: Any) -> Any:
        return sample(model, job.sizes[1], steps=2)

    jobs: dict[str, Callable[[Any, Any], Any]] = {
        "first stage": first_stage,
        "second stage": second_stage,
        "both stages and decode": both_stages,
    }
    rows = []
    for name, work in jobs.items():
        if settings.wants(name := f"scale model, {name}"):
            ours = Contender(f"{settings.workers} workers", partial(work, launched, launched_vae), parallel_config)
            baseline = Contender("stock ComfyUI", partial(work, stock, stock_vae))
            rows += race(settings, name, baseline, ours)
    return rows
