"""The set-up check: a tiny random LTX-2.5 on the workers, against plain diffusers in one process."""

from __future__ import annotations

import gc
import statistics
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from ...parallel.files import FileRef, file_ref
from ...workers.caller import executors
from ...workers.caller.config import ParallelConfig
from ...workers.caller.model_handle import ModelHandle
from ...workers.worker.context import ModelRunner, WorkerContext, on_first_rank
from ..pipeline import Progress, Settings, Video, no_progress
from . import recipe, tiny
from .pipeline import LtxPipeline
from .vae import use_neighbourhood_kernel

_PROMPT = "A paper boat drifts down a gutter in the rain."
_STEPS = 6
# Large enough that a step is mostly arithmetic, as a real model's is.
_ON_CPU = tiny.Size(8, 32, 4), Settings(width=384, height=256, frames=57, steps=_STEPS), torch.float32
_ON_GPU = tiny.Size(16, 128, 4), Settings(width=1024, height=576, frames=121, steps=_STEPS), torch.bfloat16
_LARGEST_DIFFERENCE = 1e-4
# bfloat16 rounds differently when a sum is split, so it is judged by the error relative to the signal.
_RELATIVE_ERROR = 0.05


@dataclass(frozen=True)
class Report:
    devices: str
    workers: int
    dtype: str
    link: str
    kernel: str
    layout: str
    picture_difference: float  # the largest, on a scale of 0..1
    sound_difference: float
    relative_error: float  # the worse of picture and sound
    one_process_seconds: float  # per sampling step
    workers_seconds: float

    @property
    def passed(self) -> bool:
        if self.dtype == "float32":
            return self.picture_difference <= _LARGEST_DIFFERENCE and self.sound_difference <= _LARGEST_DIFFERENCE
        return self.relative_error <= _RELATIVE_ERROR

    @property
    def speed_up(self) -> float:
        return self.one_process_seconds / self.workers_seconds

    def __str__(self) -> str:
        limit = f"{_LARGEST_DIFFERENCE:.0e} at most" if self.dtype == "float32" else f"{_RELATIVE_ERROR:.0%} relative"
        verdict = (
            "PASSED: the workers made the same video as one process."
            if self.passed
            else "FAILED: the workers' video differs. Run `splitreel doctor`, and try SPLITREEL_BACKEND=gloo."
        )
        return "\n".join(
            [
                verdict,
                f"Workers: {self.workers} on {self.devices}, in {self.dtype}; link: {self.link}",
                f"Layout: {self.layout}",
                f"Kernel: {self.kernel}",
                f"Difference from one process: picture {self.picture_difference:.1e}, sound "
                f"{self.sound_difference:.1e}, relative {self.relative_error:.1e} (allowed: {limit})",
                f"Speed-up: {self.speed_up:.2f}x ({self.workers_seconds:.3f} s a step, against "
                f"{self.one_process_seconds:.3f} s in one process with one worker's share of the machine)",
                "The picture and the sound are noise: this model is tiny, and its weights are random.",
            ]
        )


def check_setup(
    devices: str, progress: Progress = no_progress, scratch: Path | None = None, dtype: torch.dtype | None = None
) -> tuple[Report, Video]:
    """The model is written to a temporary folder, inside `scratch` if that is given."""
    if devices.strip().lower() == "auto" and not torch.cuda.device_count():
        devices = "cpu:2"  # a lone worker would prove nothing
    # "auto" could give so small a job to one worker, or split it without using the link.
    parallel_config = ParallelConfig(devices, layout="ulysses")
    device_set = parallel_config.device_set()
    if device_set.cluster:
        raise ValueError(
            f"The set-up check runs on one host. Check a cluster with `splitreel doctor --devices {device_set}`."
        )
    size, settings, usual_dtype = _ON_GPU if device_set.gpus else _ON_CPU
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="splitreel-check-", dir=scratch, ignore_cleanup_errors=True) as folder:
        try:
            saved = file_ref(tiny.save_pipeline(Path(folder), size))
            return _compare(saved, parallel_config, settings, dtype or usual_dtype, progress)
        finally:  # Windows cannot delete a file that is mapped
            gc.collect()
            executor = executors.executor_for(device_set)
            with executor.turn:
                executor.drop(executor.unused(0))


def _compare(
    folder: FileRef, parallel_config: ParallelConfig, settings: Settings, dtype: torch.dtype, progress: Progress
) -> tuple[Report, Video]:
    total, clock = _STEPS + 3, []

    def after_step(done: int, _total: int) -> None:
        clock.append(time.perf_counter())
        progress(1 + done, total)

    progress(0, total)
    pipeline = LtxPipeline(folder, parallel_config, dtype)
    video = pipeline.decode(pipeline.sample(pipeline.encode(_PROMPT, ""), settings, after_step))
    progress(total - 1, total)
    reference = ModelHandle(parallel_config, "models.diffusers_ltx.setup_check:OneProcess", {}, 0)
    status = reference.executor.status()
    arguments = recipe.DISTILLED.arguments(recipe.DISTILLED.resolve(settings))
    expected = reference.call("generate", {"folder": folder, "dtype": dtype, "arguments": arguments})[0]
    progress(total, total)

    assert video.audio is not None
    errors = [_errors(video.frames, expected["frames"]), _errors(video.audio, expected["audio"])]
    report = Report(
        devices=status["devices"],
        workers=reference.size,
        dtype=str(dtype).removeprefix("torch."),
        link=status["link"],
        kernel=status["notes"]["kernel"],
        layout=status["notes"]["layout"],
        picture_difference=errors[0][0],
        sound_difference=errors[1][0],
        relative_error=max(relative for _, relative in errors),
        one_process_seconds=_step_seconds(expected["clock"]),
        workers_seconds=_step_seconds(clock[1:]),
    )
    return report, video


def _errors(got: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """The largest difference, and the relative error. A NaN counts as the worst possible."""
    difference = (got - expected).abs_().nan_to_num_(1.0)
    relative = difference.square().mean().sqrt() / expected.std()
    return difference.max().item(), relative.nan_to_num(1.0).item()


def _step_seconds(clock: list[float]) -> float:
    """From the times at which steps ended, which leaves out the first step and its loading."""
    return statistics.median(end - start for start, end in pairwise(clock))


class OneProcess(ModelRunner):
    """Plain diffusers, on the first worker's device, so that the caller needs none."""

    @on_first_rank
    def generate(
        self, ctx: WorkerContext, folder: FileRef, dtype: torch.dtype, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        diffusers.utils.logging.disable_progress_bar()
        path, clock = ctx.locate(folder), []

        def after_step(_pipe: Any, _index: int, _timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            ctx.check_cancelled()
            tensors["latents"].sum().item()  # waits for a GPU
            clock.append(time.perf_counter())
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
        return {"frames": frames, "audio": audio[0], "clock": clock}
