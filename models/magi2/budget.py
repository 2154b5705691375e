"""Before any weight is loaded: the memory that a job needs, and its refusal with the numbers and the ways out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...parallel import memory
from ...parallel.layout import Layout
from ...parallel.memory import gigabytes
from ...parallel.planner import Topology, Workload, choose_layout
from ...workers.worker.context import WorkerContext
from .config import PreviewConfig, RefinerConfig
from .costs import preview_workload, refiner_workload
from .footprint import MODES, Footprint, compute_dtype, decoder_footprint, preview_footprint, refiner_footprint
from .latents import PIXELS_PER_CELL, Grid
from .turbo import TurboConfig

# The driver and the desktop take some of a GPU.
_USABLE = 0.9

_SMALLER = "make the video smaller or shorter (the tiers are 272p, 540p and 1080p)"
_WORKER_COUNTS = (2, 3, 4, 6, 8, 12, 16)


def check_transformer(
    config: PreviewConfig | RefinerConfig, grid: Grid, other_tokens: Sequence[int], site: Site
) -> None:
    def fits(other: Site) -> bool:
        return plan_call(config, grid, other_tokens, other).footprint.least(site.weights) <= site.capacity

    if fits(site):
        return
    needs = plan_call(config, grid, other_tokens, site).footprint
    ways = [
        f"set weights to {mode} ({gigabytes(needs.total(mode))})"
        for mode in MODES
        if needs.total(mode) <= site.capacity
    ]
    auto = replace(site, layout="auto")
    if fits(auto):
        ways.append("set layout to auto")
    # More workers on one CPU only divide its memory further.
    for count in _WORKER_COUNTS if site.device.type != "cpu" else ():
        if count > len(site.topology.hosts) and fits(
            replace(auto, topology=replace(site.topology, hosts=("",) * count))
        ):
            ways.append(f"use {count} such GPUs")
            break
    stage, mode = "preview" if isinstance(config, PreviewConfig) else "refiner", needs.leanest_mode(site.weights)
    parts = f"{gigabytes(needs.weights(mode))} of weights with {mode}, and {gigabytes(needs.working)} to work in"
    raise _refusal(stage, grid, f"{gigabytes(needs.total(mode))} on each worker ({parts})", site, ways)


def check_decoder(config: TurboConfig, grid: Grid, site: Site) -> None:
    needed = decoder_footprint(config, grid, site.device).working
    if needed > site.capacity:
        raise _refusal("decoder", grid, f"{gigabytes(needed)} on each worker, however many there are", site, [])


def _refusal(stage: str, grid: Grid, need: str, site: Site, ways: list[str]) -> ValueError:
    size = f"{grid[2] * PIXELS_PER_CELL}x{grid[1] * PIXELS_PER_CELL}"
    return ValueError(
        f"MAGI-2's {stage} at {size} needs about {need}, but a worker on {site.device} has "
        f"{gigabytes(site.capacity)}. You can {', or '.join([*ways, _SMALLER])}."
    )


@dataclass(frozen=True)
class Site:
    """The smallest worker's device, the pool's measurements and the user's wishes."""

    device: torch.device
    capacity: int
    topology: Topology
    weights: str = "auto"
    layout: str = "auto"


@dataclass(frozen=True)
class Plan:
    work: Workload
    layout: Layout
    footprint: Footprint
    for_memory: bool = False  # the fastest layout was passed over, as it would not fit


def capacity_of(ctx: WorkerContext) -> int:
    """The device's whole memory counts, because other models leave it when asked."""
    return memory.total_bytes(ctx.device) // ctx.sharers


def plan_call(config: PreviewConfig | RefinerConfig, grid: Grid, other_tokens: Sequence[int], site: Site) -> Plan:
    """`other_tokens` counts all but the video's cells, for each guidance branch."""
    size, branches, longest = compute_dtype(site.device).itemsize, len(other_tokens), max(other_tokens)

    def plan(wish: str) -> Plan:
        if isinstance(config, PreviewConfig):
            work = preview_workload(config, math.prod(grid) + longest, branches, size)
            layout, _ = choose_layout(wish, work, site.topology)
            return Plan(work, layout, preview_footprint(config, branches * work.tokens, layout, site.device))
        work = refiner_workload(config, grid, longest, branches, size)
        layout, _ = choose_layout(wish, work, site.topology)
        # Ranks that the layout leaves idle still hold their shards.
        footprint = refiner_footprint(config, grid, longest, layout, site.device)
        return Plan(work, layout, replace(footprint, ranks=len(site.topology.hosts)))

    fastest = plan(site.layout)
    if site.layout == "auto" and fastest.footprint.least(site.weights) > _USABLE * site.capacity:
        leanest = plan("ulysses")
        if leanest.footprint.working < fastest.footprint.working:
            return replace(leanest, for_memory=True)
    return fastest
