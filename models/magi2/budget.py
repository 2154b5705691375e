"""Before any weight is loaded: the memory that a job needs, and its refusal with the numbers and the ways out."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from ...parallel import memory
from ...parallel.layout import Layout
from ...parallel.memory import gigabytes
from ...parallel.planner import choose_layout
from ...parallel.topology import Topology
from ...workers.worker.context import WorkerContext
from .config import PreviewConfig, RefinerConfig
from .costs import preview_workload, refiner_workload
from .experts import is_expert_weight, share_experts
from .latents import FRAMES_PER_LATENT, PIXELS_PER_CELL, Grid
from .preview import Preview
from .refiner import Refiner
from .tokens import piece_length
from .turbo import SLICE_ELEMENTS, TurboConfig
from .window import gather_limit

MODES = ("replicate", "shard", "stream")
# Room to ask for before the text encoder, the image encoder or the audio decoder runs. The most is for 7000-token
# prompts: two streamed layers and their activations.
ENCODER_BYTES = 10 * 10**9


@dataclass(frozen=True)
class Footprint:
    """Bytes on the fullest of `ranks` ranks. `dense` and `experts` go by layer."""

    working: int
    ranks: int = 1
    outside: int = 0
    dense: tuple[int, ...] = (0,)
    experts: tuple[int, ...] = (0,)

    def weights(self, mode: str) -> int:
        """Shard and stream hold the present layer and the next. A rank's experts are never sharded further."""
        if mode == "stream":
            return self.outside + 2 * max(map(sum, zip(self.dense, self.experts, strict=True)))
        dense = sum(self.dense)
        if mode == "shard" and self.ranks > 1:
            dense = dense // self.ranks + 2 * max(self.dense)
        return self.outside + dense + sum(self.experts)

    def total(self, mode: str) -> int:
        return self.weights(mode) + self.working

    def leanest_mode(self, wish: str) -> str:
        """Among those that the user's `weights` allows."""
        return min(MODES, key=self.total) if wish == "auto" else wish

    def least(self, wish: str) -> int:
        return self.total(self.leanest_mode(wish))


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def preview_footprint(config: PreviewConfig, tokens: int, layout: Layout, device: torch.device) -> Footprint:
    """For `tokens` in all guidance branches together."""
    dtype, piece = compute_dtype(device), piece_length(device)
    size, own = dtype.itemsize, layout.held_tokens(math.ceil(tokens / layout.batch))
    held = own * config.width * size * (config.num_streams + 1)
    # The sinks rescale the attention's result in float32.
    attention = own * (_attention_bytes(config, layout, size) + 4 * config.width)
    # Five copies of the input on their way to and from the experts, and the plain activation's temporaries.
    rows = min(tokens, 2 * piece) * config.top_k
    experts = 5 * own * config.width * size + rows * config.expert_width * (2 * size + 12)
    dense = min(own, piece) * config.mlp_width * (2 * size + 12)
    share = share_experts(config, layout.workers)[0]
    return Footprint(held + max(attention, experts, dense), layout.workers, *_weights(config, dtype, share))


def refiner_footprint(
    config: RefinerConfig, grid: Grid, other_tokens: int, layout: Layout, device: torch.device
) -> Footprint:
    dtype, window = compute_dtype(device), config.window
    tokens = math.prod(grid) + other_tokens
    size, own = dtype.itemsize, layout.held_tokens(tokens)
    # The float32 residual, the angles, and the window's gather indices.
    copies = (2 * window.frame_radius + 1) * (2 * window.row_radius + 1)
    held = own * (4 * config.width + 3 * config.head_dim) + 4 * copies * tokens // layout.ring
    kv_width = config.num_kv_heads * config.head_dim
    gathered = 2 * size * min(gather_limit(device), copies * own * kv_width)
    attention = own * _attention_bytes(config, layout, size) + gathered
    mlp = min(own, piece_length(device)) * config.mlp_width * (2 * size + 12)
    return Footprint(held + max(attention, mlp), layout.workers, *_weights(config, dtype, None))


def decoder_footprint(config: TurboConfig, grid: Grid, device: torch.device) -> Footprint:
    """Each rank decodes whole windows, so more ranks do not make this smaller."""
    frames = FRAMES_PER_LATENT * (max(config.first_window, config.window) + 2)
    # The widest volume leaves the last upsampler, at half the pixels' size in each direction.
    frame = config.widths[-2] * grid[1] * grid[2] * 64
    sliced = min(frames, max(SLICE_ELEMENTS // frame, 1) + 2)
    return Footprint(int(compute_dtype(device).itemsize * frame * (2.25 * frames + 4 * sliced)))


def _attention_bytes(config: PreviewConfig | RefinerConfig, layout: Layout, size: int) -> int:
    """Per token of a rank's own."""
    q, kv = config.width * size, 2 * config.num_kv_heads * config.head_dim * size
    total = 3 * q + kv
    if layout.ulysses > 1:  # messages out and in, each way
        total += 2 * (q + kv)
    if layout.ring > 1:  # one payload out and two in, and partial results merged in float32
        total += 3 * kv + 12 * config.width
    return total


@functools.lru_cache(maxsize=64)
def _weights(
    config: PreviewConfig | RefinerConfig, dtype: torch.dtype, share: range | None
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    def count(module: nn.Module, experts: bool) -> int:
        return sum(p.nbytes for name, p in module.named_parameters() if is_expert_weight(name) == experts)

    with torch.device("meta"):
        model = Preview(config, dtype, share) if isinstance(config, PreviewConfig) else Refiner(config, dtype)
    dense, experts = (tuple(count(layer, kind) for layer in model.layers) for kind in (False, True))
    return count(model, False) - sum(dense), dense, experts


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
            replace(auto, topology=replace(site.topology, hosts=("",) * count, speeds=(), memory_rates=()))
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
    layout: Layout
    footprint: Footprint


def capacity_of(ctx: WorkerContext) -> int:
    """The device's whole memory counts, because other models leave it when asked."""
    return memory.total_bytes(ctx.device) // ctx.sharers


def plan_call(config: PreviewConfig | RefinerConfig, grid: Grid, other_tokens: Sequence[int], site: Site) -> Plan:
    """`other_tokens` counts all but the video's cells, for each guidance branch."""
    size, branches, longest = compute_dtype(site.device).itemsize, len(other_tokens), max(other_tokens)

    def plan(wish: str) -> Plan:
        if isinstance(config, PreviewConfig):
            work = preview_workload(config, math.prod(grid) + longest, branches, size)
            layout = choose_layout(wish, work, site.topology).layout
            return Plan(layout, preview_footprint(config, branches * work.tokens, layout, site.device))
        work = refiner_workload(config, grid, longest, branches, size)
        layout = choose_layout(wish, work, site.topology).layout
        # Ranks that the layout leaves idle still hold their shards.
        footprint = refiner_footprint(config, grid, longest, layout, site.device)
        return Plan(layout, replace(footprint, ranks=len(site.topology.hosts)))

    fastest = plan(site.layout)
    if site.layout == "auto" and fastest.footprint.least(site.weights) > _USABLE * site.capacity:
        leanest = plan("ulysses")
        if leanest.footprint.working < fastest.footprint.working:
            return leanest
    return fastest
