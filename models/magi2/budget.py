"""Refusing a job that cannot fit, with the numbers and the ways out, before any weight is loaded."""

from collections.abc import Sequence
from dataclasses import replace

from ...parallel.memory import gigabytes
from .config import PreviewConfig, RefinerConfig
from .footprint import MODES, decoder_footprint
from .latents import PIXELS_PER_CELL, Grid
from .plans import Site, plan_call
from .turbo import TurboConfig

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
