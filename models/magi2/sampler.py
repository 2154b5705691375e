"""MAGI-2's schedule, guidance and solver, and the hand-off from the preview to the refiner."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from diffusers import UniPCMultistepScheduler
from torch import Tensor
from torch.nn import functional

from .config import TRAINING_STEPS

# (latents, integer timestep) to one velocity per latent: batch 2 with the conditional branch first, or batch 1.
Predict = Callable[[Sequence[Tensor], int], Sequence[Tensor]]


@dataclass(frozen=True)
class Step:
    """The state after one step, and the guided velocities that led to it."""

    latents: list[Tensor]
    velocities: list[Tensor]


def make_solver(steps: int, shift: float) -> UniPCMultistepScheduler:
    """Second-order UniPC on the official spacing, which is not the one that diffusers picks by itself."""
    solver = UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=shift)
    solver.set_timesteps(sigmas=np.linspace(float(np.float32(0.999)), 0.0, steps + 1)[:-1])
    solver.set_begin_index(0)
    return solver


def guide(velocity: Tensor, scale: float) -> Tensor:
    if len(velocity) == 1:
        return velocity
    conditional, unconditional = velocity.chunk(2)
    return unconditional + scale * (conditional - unconditional)


def denoise(
    predict: Predict, latents: Sequence[Tensor], scales: Sequence[float], steps: int, shift: float
) -> Iterator[Step]:
    """Run the whole schedule. The latents share the model call; each has its own guidance scale and solver history."""
    solvers = [make_solver(steps, shift) for _ in latents]
    for timestep in solvers[0].timesteps:
        velocities = [guide(v, scale) for v, scale in zip(predict(latents, int(timestep)), scales, strict=True)]
        latents = [
            solver.step(velocity, timestep, latent).prev_sample
            for solver, velocity, latent in zip(solvers, velocities, latents, strict=True)
        ]
        yield Step(latents, velocities)


def signal_scale(noise_index: int) -> float:
    """How much of the preview survives the hand-off: a zero-terminal-SNR diffusion schedule, read at one index."""
    betas = np.linspace(math.sqrt(0.00085), math.sqrt(0.012), TRAINING_STEPS) ** 2
    signal = np.sqrt(np.cumprod(1 - betas))
    return float((signal[noise_index] - signal[-1]) * signal[0] / (signal[0] - signal[-1]))


def upsample(video: Tensor, rows: int, columns: int) -> Tensor:
    """A preview latent [1, C, T, H, W] at twice the frame rate and the refiner's size."""
    size = (2 * video.shape[2] - 1, rows, columns)
    return functional.interpolate(video, size=size, mode="trilinear", align_corners=True)


def add_noise(video: Tensor, noise: Tensor, noise_index: int) -> Tensor:
    """The refiner's starting state. The mix keeps the variance; it is not the flow interpolation."""
    scale = signal_scale(noise_index)
    return scale * video + math.sqrt(max(1 - scale**2, 0.0)) * noise
