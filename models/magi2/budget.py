"""Refusing a job that cannot fit, with the numbers and the ways out, before any weight is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...parallel.memory import gigabytes
from ...parallel.planner import Machine
from ...parallel.workers.placement import Placement
from .config import PreviewConfig, RefinerConfig
from .footprint import MODES, Footprint, decoder_footprint
from .latents import PIXELS_PER_CELL, Grid
from .plans import plan_call
from .turbo import TurboConfig

_SMALLER = "make the video smaller or shorter (the tiers are 272p, 540p and 1080p)"
_WORKER_COUNTS = (2, 3, 4, 6, 8, 12, 16)


@dataclass(frozen=True)
class Capacity:
    """The smallest worker's device. Its whole memory counts, because other models leave it when asked."""

    device: str
    num_bytes: int
    machine: Machine
    placement: Placement

    def check_transformer(self, config: PreviewConfig | RefinerConfig, grid: Grid, other_tokens: Sequence[int]) -> None:
        weights, workers = self.placement.weights, len(self.machine.hosts)

        def footprint(layout: str, count: int = workers) -> Footprint:
            machine = self.machine if count == workers else replace(self.machine, hosts=("",) * count)
            return plan_call(config, grid, other_tokens, layout, machine, torch.device(self.device)).footprint

        def best_mode(needs: Footprint) -> str:
            return min(MODES, key=needs.total) if weights == "auto" else weights

        def fits(needs: Footprint) -> bool:
            return needs.total(best_mode(needs)) <= self.num_bytes

        needs = footprint(self.placement.layout)
        if fits(needs):
            return
        ways = [
            f"set weights to {mode} ({gigabytes(needs.total(mode))})"
            for mode in MODES
            if needs.total(mode) <= self.num_bytes
        ]
        if fits(footprint("ulysses")):
            ways.append("set layout to ulysses")
        # More workers on one CPU only divide its memory further.
        counts = [count for count in _WORKER_COUNTS if count > workers and self.device != "cpu"]
        if enough := next((count for count in counts if fits(footprint("ulysses", count))), None):
            ways.append(f"use {enough} such GPUs with layout ulysses")
        stage, mode = "preview" if isinstance(config, PreviewConfig) else "refiner", best_mode(needs)
        parts = f"{gigabytes(needs.weights(mode))} of weights with {mode}, and {gigabytes(needs.working)} to work in"
        raise self._refusal(stage, grid, f"{gigabytes(needs.total(mode))} on each worker ({parts})", ways)

    def check_decoder(self, config: TurboConfig, grid: Grid) -> None:
        needed = decoder_footprint(config, grid, torch.device(self.device)).working
        if needed > self.num_bytes:
            raise self._refusal("decoder", grid, f"{gigabytes(needed)} on each worker, however many there are", [])

    def _refusal(self, stage: str, grid: Grid, need: str, ways: list[str]) -> ValueError:
        size = f"{grid[2] * PIXELS_PER_CELL}x{grid[1] * PIXELS_PER_CELL}"
        return ValueError(
            f"MAGI-2's {stage} at {size} needs about {need}, but a worker on {self.device} has "
            f"{gigabytes(self.num_bytes)}. You can {', or '.join([*ways, _SMALLER])}."
        )
