"""What the two decode benchmarks have in common: their jobs, their sizes, and how working memory is measured."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..parallel import memory
from ..workers.caller.config import ParallelConfig
from ..workers.caller.model_handle import ModelHandle
from .harness import Contender, Row, Settings, race


@dataclass(frozen=True)
class Case:
    """On GPUs, decoders have their released widths and decode `gpu_shape`. On CPUs they are narrower and shallower."""

    kind: str  # plain, tiled or small
    diffusion: bool
    cpu_shape: tuple[int, int, int]  # of the latent: frames, height, width
    gpu_shape: tuple[int, int, int] = (16, 16, 24)

    def shape(self, settings: Settings) -> tuple[int, int, int]:
        return self.gpu_shape if on_gpu(settings) else self.cpu_shape

    def name(self, settings: Settings, host: str) -> str:
        frames, height, width = self.shape(settings)
        decoder = "diffusion" if self.diffusion else "convolutional"
        return f"{host}, {self.kind} {decoder} decode, {width * 32}x{height * 32}x{frames * 8 - 7}"

    def latent(self, settings: Settings, channels: int) -> torch.Tensor:
        return torch.randn(1, channels, *self.shape(settings), generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Launched:
    """A decode on workers. `handle` may be asked once it has run."""

    run: Callable[[], Any]
    handle: Callable[[], ModelHandle]


def on_gpu(settings: Settings) -> bool:
    return settings.device.type == "cuda"


def diffusion_stages(settings: Settings) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """The head size, and each stage's width and depth. Windows and upsamplers are always the released ones."""
    if on_gpu(settings):
        return 64, (2048, 1024, 512, 512, 256), (4, 6, 4, 2, 8)
    return 32, (256, 128, 64, 64, 32), (1, 1, 1, 1, 1)


def conv_blocks(settings: Settings) -> tuple[int, int]:
    """The last block's width, and the layers in each block."""
    return (128, 4) if on_gpu(settings) else (32, 1)


def compare(
    settings: Settings, case: Case, host: str, stock: Callable[[], Any], launch: Callable[[ParallelConfig], Launched]
) -> list[Row]:
    """Race the host's own decode against all workers and one. A small job has one worker as its baseline."""
    configs = {"all workers": settings.parallel_config(), "one worker": settings.one_worker()}
    if case.kind == "plain":  # the longest jobs; the tiled ones show what one worker costs
        del configs["one worker"]
    launched = {name: launch(parallel_config) for name, parallel_config in configs.items()}
    ours = [Contender(name, launched[name].run, parallel_config) for name, parallel_config in configs.items()]
    job = case.name(settings, host)
    if case.kind == "small":
        rows = race(settings, job, ours[-1], *ours[:-1], short=True)
    else:
        rows = race(settings, job, Contender(host, stock), *ours)
    for row in rows:
        row.note = launched[row.contender].handle().executor.notes["decode"] if row.contender in launched else ""
    if case.kind == "plain":
        alone, each = _own_working_bytes(settings.device, stock), _working_bytes(launched[rows[1].contender])
        rows[0].note = f"works in {alone / 1e6:.0f} MB"
        rows[1].note += f"; each works in at most {each / 1e6:.0f} MB ({math.ceil(100 * each / alone)}%)"
    return rows


def _own_working_bytes(device: torch.device, run: Callable[[], Any]) -> int:
    """The peak over what the process holds at rest, which includes the weights."""
    memory.give_back(device)
    memory.reset_peak(device)
    resting = memory.used_bytes(device)
    run()
    return memory.peak_bytes(device) - resting


def _working_bytes(launched: Launched) -> int:
    resting = launched.handle().call("rest")
    launched.run()
    return max(cost["peak_bytes"] - held for cost, held in zip(launched.handle().costs, resting, strict=True))
