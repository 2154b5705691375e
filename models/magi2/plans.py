"""For one call of a transformer: the layout that the workers will take, and the memory that it needs.

The caller asks before anything is loaded and the workers ask at every call, so both come here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...parallel.layout import Layout
from ...parallel.planner import Machine, Workload, choose_layout
from .config import PreviewConfig, RefinerConfig
from .costs import preview_workload, refiner_workload
from .footprint import Footprint, compute_dtype, preview_footprint, refiner_footprint
from .latents import Grid


@dataclass(frozen=True)
class Plan:
    work: Workload
    layout: Layout
    footprint: Footprint


def plan_call(
    config: PreviewConfig | RefinerConfig,
    grid: Grid,
    other_tokens: Sequence[int],
    wish: str,
    machine: Machine,
    device: torch.device,
) -> Plan:
    """`other_tokens` counts all but the video's cells, for each guidance branch. `wish` is the user's layout."""
    size, branches, longest = compute_dtype(device).itemsize, len(other_tokens), max(other_tokens)
    if isinstance(config, PreviewConfig):
        work = preview_workload(config, math.prod(grid) + longest, branches, size)
        layout, _ = choose_layout(wish, work, machine)
        return Plan(work, layout, preview_footprint(config, branches * work.tokens, layout, device))
    work = refiner_workload(config, grid, longest, branches, size)
    layout, _ = choose_layout(wish, work, machine)
    # Ranks that the layout leaves idle still hold their shards.
    footprint = replace(refiner_footprint(config, grid, longest, layout, device), ranks=len(machine.hosts))
    return Plan(work, layout, footprint)
