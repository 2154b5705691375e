"""The caller's side of a decode, for every VAE. A decode is a list of tiles; a whole video is a list of one.

Where that keeps all busy, each tile goes to one worker. Otherwise, as with a whole video or two tiles on eight workers,
all workers share each tile and exchange its halo. The values are the same either way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from ...parallel.decode.frames import Frames
from ...parallel.decode.layers import Layers
from ...parallel.decode.schedule import Extent, Footprint, Schedule, all_workers, fastest
from ...parallel.decode.shares import Shares
from ...parallel.topology import Topology
from ...workers.caller.model_handle import ModelHandle, PerRank
from ..pipeline import Progress, no_progress
from .runner import RankPlan, ShardPlan, in_order

# Of a device, beside the decoder's weights and whatever cannot be offloaded.
_USABLE_MEMORY = 0.8

T = TypeVar("T")


@dataclass(frozen=True)
class Tile(Extent):
    """One call of the decoder.

    `volume` [..., H, W] is the input, or None if the workers derive it from `options`. `noise` answers the decoder's
    draws in order; each tensor is [..., H, W] at some multiple of `size`.
    """

    volume: torch.Tensor | None
    noise: Sequence[torch.Tensor] = ()
    options: dict[str, Any] = field(default_factory=dict)
    into: Frames | None = None  # where its output goes; by default, to a new tensor


@dataclass(frozen=True)
class Decode(Generic[T]):
    """What a VAE's adapter makes of one decode."""

    layers: Layers
    tiles: Sequence[Tile]
    footprint: Footprint
    blend: Callable[[Iterator[torch.Tensor]], T]  # takes the tiles' outputs in order, on the CPU
    arguments: dict[str, Any] = field(default_factory=dict)  # further ones for the runner's `decode`
    progress: Progress = no_progress
    topic: str = "decode"  # of the note that says how it was divided


def require_latent(latent: torch.Tensor, channels: int) -> None:
    """Refuse in the caller what would fail on the workers."""
    if latent.ndim != 5 or latent.shape[1] != channels or latent.numel() == 0:
        raise ValueError(
            f"This decoder takes a video latent [batch, {channels}, frames, height, width], not one of shape "
            f"{list(latent.shape)}. Check that the latent and the VAE belong to the same model."
        )


def decode(handle: ModelHandle, job: Decode[T]) -> T:
    """Schedule the tiles, have the workers compute them, and blend them as they arrive."""
    layers, tiles = job.layers, job.tiles
    layers.require_size(tile.size for tile in tiles)
    if handle.parallel_config.layout == "auto" and handle.size > 1:
        schedule = fastest(layers, tiles, job.footprint, *_measured(handle))
    else:
        schedule = all_workers(layers, tiles, most_workers(handle))
    working_bytes = int(schedule.most_cells * job.footprint.working_bytes)
    plans = PerRank([plan_for(rank, tiles, schedule, working_bytes) for rank in range(handle.size)])
    handle.executor.note(job.topic, _describe(schedule, handle.size))
    with closing(handle.stream("decode", {"plan": plans, **job.arguments}, working_bytes=working_bytes)) as stream:
        del plans
        arrived = in_order(stream)

        def joined() -> Iterator[torch.Tensor]:
            for done, (tile, shares) in enumerate(zip(tiles, schedule.shares, strict=True), 1):
                output = _join(arrived, shares, tile.into)
                job.progress(done, len(tiles))
                yield output

        outputs = joined()
        result = job.blend(outputs)
        if next(outputs, None) is not None or next(arrived, None) is not None:
            raise RuntimeError("The tiling loop asked for fewer tiles than it had planned. Please report this.")
    return result


def plan_for(rank: int, tiles: Sequence[Tile], schedule: Schedule, working_bytes: int) -> RankPlan:
    """Only what one rank needs. Noise that several of its tiles have in common crosses once."""
    shards: list[ShardPlan] = []
    noise: dict[int, torch.Tensor] = {}
    for tile, shares, owner in zip(tiles, schedule.shares, schedule.owners, strict=True):
        shard = ShardPlan(
            size=tile.size,
            grid=shares.grid,
            speeds=shares.speeds,
            owner=owner,
            cells=tile.cells,
            volume=None,
            noise=[],
            options={},
            frames=None,
        )
        if 0 <= (index := rank - owner) < shares.count:
            noise |= {id(tensor): shares.held_part(index, tensor) for tensor in tile.noise}
            shard["volume"] = None if tile.volume is None else shares.held_part(index, tile.volume)
            shard["noise"], shard["options"] = [id(tensor) for tensor in tile.noise], tile.options
            shard["frames"] = tile.into.address if tile.into else None
        shards.append(shard)
    return RankPlan(
        workers=schedule.workers, shared=schedule.is_shared, working=working_bytes, shards=shards, noise=noise
    )


def most_workers(handle: ModelHandle) -> int:
    return 1 if handle.parallel_config.layout == "single" else handle.size


def _measured(handle: ModelHandle) -> tuple[Topology, int]:
    """The workers' present speeds, and the bytes that a decode may take of the smallest device."""
    while (pool := handle.executor.live_pool) is None or not (pool.ready and pool.has_true_profile):
        handle.call("rest")
    seats = [(worker.host, worker.device) for worker in pool.workers]
    facts = [worker.facts for worker in pool.workers if worker.facts]
    room = min(each.total_memory // seats.count(seat) for each, seat in zip(facts, seats, strict=True))
    return facts[0].topology, int(room * _USABLE_MEMORY)


def _describe(schedule: Schedule, pool_size: int) -> str:
    count, workers = len(schedule.shares), schedule.workers
    if schedule.is_shared:
        how = "seamless, in {} x {} shares".format(*schedule.shares[0].grid)
        return how if count == 1 else f"{count} tiles, each {how}"
    where = "one worker" if workers == 1 else f"{workers} workers"
    where += f" of {pool_size}" if workers < pool_size else ""
    return f"{count} tiles on {where}" if count > 1 else f"whole, on {where}"


def _join(arrived: Iterator[torch.Tensor], shares: Shares, into: Frames | None) -> torch.Tensor:
    """A worker that has put its share into the frames itself sends an empty tensor."""
    first = next(arrived)
    if into:
        output = into.tensor
    elif shares.count == 1:
        return first
    else:
        height, width = shares.owned(0, -1).shape
        whole = shares.whole(-1).scaled(first.shape[-2] // height, first.shape[-1] // width)
        output = first.new_empty((*first.shape[:-2], *whole.shape))
    for index in range(shares.count):
        share = next(arrived) if index else first
        if share.numel():
            shares.owned_part(index, output).copy_(share)
    return output
