"""What the two set-up checks share: the node's, of stock graphs, and `splitreel demo`'s, of pipelines."""

from __future__ import annotations

import gc
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from ..workers.caller import executors
from ..workers.caller.config import ParallelConfig
from .pipeline import Video

_LARGEST_DIFFERENCE = 1e-4
# 16-bit types, and a GPU's convolutions, round differently when a sum is split. They are judged against the signal.
_RELATIVE_ERROR = 0.05


@dataclass(frozen=True)
class Report:
    """It gives no speed-up, because that of so small a job says nothing about a real one."""

    devices: str
    workers: int
    dtype: str
    link: str
    kernel: str
    layout: str
    picture_difference: float  # the largest, on a scale of 0..1
    sound_difference: float
    relative_error: float  # the worse of picture and sound

    @classmethod
    def of(cls, parallel_config: ParallelConfig, dtype: torch.dtype, video: Video, expected: Video) -> Report:
        """Just after the workers have made `video`."""
        assert video.audio is not None and expected.audio is not None
        status = executors.executor_for(parallel_config.device_set()).status()
        picture, sound = _errors(video.frames, expected.frames), _errors(video.audio, expected.audio)
        return cls(
            devices=status["devices"],
            workers=len(status["workers"]),
            dtype=str(dtype).removeprefix("torch."),
            link=status["link"],
            kernel=status["notes"]["kernel"],
            layout=status["notes"]["layout"],
            picture_difference=picture[0],
            sound_difference=sound[0],
            relative_error=max(picture[1], sound[1]),
        )

    @property
    def passed(self) -> bool:
        if self._is_exact:
            return self.picture_difference <= _LARGEST_DIFFERENCE and self.sound_difference <= _LARGEST_DIFFERENCE
        return self.relative_error <= _RELATIVE_ERROR

    @property
    def _is_exact(self) -> bool:
        return self.dtype == "float32" and self.devices.startswith("cpu")

    def __str__(self) -> str:
        limit = f"{_LARGEST_DIFFERENCE:.0e} at most" if self._is_exact else f"{_RELATIVE_ERROR:.0%} relative"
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
                "The picture and the sound are noise: this model is tiny, and its weights are random.",
            ]
        )


def config_for(devices: str) -> ParallelConfig:
    if devices.strip().lower() == "auto" and not torch.cuda.device_count():
        devices = "cpu:2"  # a lone worker would prove nothing
    # "auto" could give so small a job to one worker, or split it without using the link.
    parallel_config = ParallelConfig(devices, layout="ulysses")
    device_set = parallel_config.device_set()
    if device_set.cluster:
        raise ValueError(
            f"The set-up check runs on one host. Check a cluster with `splitreel doctor --devices {device_set}`."
        )
    return parallel_config


@contextmanager
def model_folder(parallel_config: ParallelConfig, inside: Path | None = None) -> Iterator[Path]:
    """A temporary folder. The workers let go of its files first, because Windows cannot delete one that is mapped."""
    with tempfile.TemporaryDirectory(prefix="splitreel-check-", dir=inside, ignore_cleanup_errors=True) as folder:
        try:
            yield Path(folder)
        finally:
            gc.collect()
            executor = executors.executor_for(parallel_config.device_set())
            with executor.turn:
                executor.drop(executor.unused(0))


def _errors(got: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """The largest difference, and the relative error. A NaN counts as the worst possible."""
    difference = (got - expected).abs_().nan_to_num_(1.0)
    relative = difference.square().mean().sqrt() / expected.std()
    return difference.max().item(), relative.nan_to_num(1.0).item()
