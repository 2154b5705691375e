"""The Set-up check: a tiny random LTX-2.5 from ComfyUI's own loader and sampler, with the launcher and without."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import comfy.sd
import torch
import torch.nn.functional as F

from ....models.pipeline import Progress, Video
from ....models.setup_report import Report, config_for, model_folder
from ....workers.caller.config import ParallelConfig
from ...caller.model_proxy import launch_model
from ...caller.vae_proxy import launch_vae
from . import tiny, tiny_job

# Heads that are wide enough for the fast attention kernels.
_SIZES = {"attention_head_dim": 64, "cross_attention_dim": 512, "connector_attention_head_dim": 64}
_SIZES |= {"audio_attention_head_dim": 32, "audio_cross_attention_dim": 256, "audio_connector_attention_head_dim": 32}
_WIDTH, _HEIGHT, _FRAMES = 256, 160, 25
_FRAME_RATE, _SAMPLE_RATE = 24, 16000


def check_setup(devices: str, progress: Progress, scratch: Path) -> tuple[Report, Video]:
    """The checkpoint is written to a temporary folder inside `scratch`."""
    parallel_config = config_for(devices)
    with model_folder(parallel_config, scratch) as folder:
        return _compare(folder / "tiny.safetensors", parallel_config, progress)


def _compare(path: Path, parallel_config: ParallelConfig, progress: Progress) -> tuple[Report, Video]:
    progress(0, 3)
    weights = tiny_job.weights_of(tiny.transformer("2.5", **_SIZES), tiny_job.PREFIX)
    weights |= tiny_job.video_vae("2.3", tiny_job.CONV_VAE, "vae.")
    tiny_job.save(path, weights, {"transformer": tiny.CONFIGS["2.5"] | _SIZES, "vae": tiny_job.CONV_VAE})
    model, _, vae, _ = comfy.sd.load_checkpoint_guess_config(str(path), output_clip=False)
    progress(1, 3)
    expected = _generate(model, vae)
    progress(2, 3)
    video = _generate(launch_model(model, parallel_config), launch_vae(vae, parallel_config))
    progress(3, 3)
    dtype = min(model.model.get_dtype(), vae.vae_dtype, key=lambda each: each.itemsize)
    return Report.of(parallel_config, dtype, video, expected), video


def _generate(model: Any, vae: Any) -> Video:
    """Workers decode no sound, so the audio latent itself is stretched into a waveform."""
    picture, sound = tiny_job.sample(model, (_WIDTH, _HEIGHT, _FRAMES), cfg=1.0, steps=2, text_tokens=16)
    frames = vae.decode(picture)[0].to("cpu", torch.float32)
    waveform = F.interpolate(sound.reshape(1, 2, -1).to("cpu", torch.float32), _SAMPLE_RATE * _FRAMES // _FRAME_RATE)
    return Video(frames, _FRAME_RATE, waveform[0] * 0.05, _SAMPLE_RATE)
