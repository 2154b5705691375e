"""Before anything is loaded: the layout that a call of a transformer can expect, and the memory that it needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...parallel import memory
from ...parallel.layout import Layout
from ...parallel.planner import Topology, Workload, choose_layout
from ...workers.worker.context import WorkerContext
from .config import PreviewConfig, RefinerConfig
from .costs import preview_workload, refiner_workload
from .footprint import Footprint, compute_dtype, preview_footprint, refiner_footprint
from .latents import Grid

# The driver and the desktop take some of a GPU.
_USABLE = 0.9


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
