"""`splitreel demo`: a tiny random LTX-2.5 on the workers, against plain diffusers in one process."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import diffusers
import torch
import transformers

from ...parallel.files import FileRef, file_ref
from ...workers.caller.config import ParallelConfig
from ...workers.caller.model_handle import ModelHandle
from ...workers.worker.context import ModelRunner, WorkerContext, on_first_rank
from ..pipeline import Progress, Settings, Video, no_progress
from ..setup_report import Report, config_for, model_folder
from . import recipe, tiny
from .pipeline import LtxPipeline
from .vae import use_neighbourhood_kernel

_PROMPT = "A paper boat drifts down a gutter in the rain."
_STEPS = 3
_SIZE, _SETTINGS = tiny.Size(8, 32, 2), Settings(width=256, height=160, frames=25, steps=_STEPS)


def check_setup(devices: str, progress: Progress = no_progress) -> tuple[Report, Video]:
    parallel_config = config_for(devices)
    dtype = torch.bfloat16 if parallel_config.device_set().gpus else torch.float32
    transformers.utils.logging.disable_progress_bar()
    with model_folder(parallel_config) as folder:
        return _compare(file_ref(tiny.save_pipeline(folder, _SIZE)), parallel_config, dtype, progress)


def _compare(
    folder: FileRef, parallel_config: ParallelConfig, dtype: torch.dtype, progress: Progress
) -> tuple[Report, Video]:
    total = _STEPS + 3
    progress(0, total)
    pipeline = LtxPipeline(folder, parallel_config, dtype)
    latents = pipeline.sample(pipeline.encode(_PROMPT, ""), _SETTINGS, lambda done, _: progress(1 + done, total))
    video = pipeline.decode(latents)
    progress(total - 1, total)
    reference = ModelHandle(parallel_config, "models.diffusers_ltx.setup_check:OneProcess", {}, 0)
    arguments = recipe.DISTILLED.arguments(recipe.DISTILLED.resolve(_SETTINGS))
    expected = reference.call("generate", {"folder": folder, "dtype": dtype, "arguments": arguments})[0]
    progress(total, total)
    return Report.of(parallel_config, dtype, video, replace(video, **expected)), video


class OneProcess(ModelRunner):
    """Plain diffusers, on the first worker's device, so that the caller needs none."""

    @on_first_rank
    def generate(
        self, ctx: WorkerContext, folder: FileRef, dtype: torch.dtype, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        diffusers.utils.logging.disable_progress_bar()
        path = ctx.locate(folder)

        def after_step(_pipe: Any, _index: int, _timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            ctx.check_cancelled()
            return tensors

        pipe = diffusers.LTX2Pipeline.from_pretrained(path, dtype={"default": dtype, "vocoder": torch.float32})
        pipe.to(ctx.device).set_progress_bar_config(disable=True)
        generator = torch.Generator().manual_seed(0)
        latents = pipe(_PROMPT, **arguments, generator=generator, callback_on_step_end=after_step, output_type="latent")
        decoder = diffusers.LTX2VideoDiffusionDecoderModel.from_pretrained(path / "diffusion_decoder", dtype=dtype)
        use_neighbourhood_kernel(decoder)  # its own would build a mask of tokens x tokens
        pixels = decoder.to(ctx.device).decode(latents.frames.to(dtype), generator=generator).sample
        audio = pipe.vocoder(pipe.audio_vae.float().decode(latents.audio.float()).sample)
        frames = pixels[0].cpu().permute(1, 2, 3, 0).float().mul_(0.5).add_(0.5).clamp_(0, 1)
        return {"frames": frames, "audio": audio[0]}
