"""A decode as a list of tiles, each one call of the decoder: a whole video, or a tile of one.

The caller deals the tiles out (`decoded`), and the workers compute them (`serve_tiles`). Where that keeps all busy,
each tile goes to one worker. Otherwise, as with a whole video or two tiles on eight workers, all workers share each
tile and exchange its borders. The values are the same either way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from ...parallel.decode.halo import DoesNotFit, HaloExchange
from ...parallel.decode.layers import Layers
from ...parallel.decode.noise import given_noise
from ...parallel.decode.schedule import Extent, Footprint, Schedule, all_workers, fastest
from ...parallel.decode.shares import Shares
from ...parallel.hooks import before_each
from ...parallel.planner import Topology
from ...workers.caller.model_handle import ModelHandle, PerRank
from ...workers.worker.context import WorkerContext
from .tiles import in_order, report_no_room, run_tiles

# Of a device, beside the decoder's weights and whatever cannot be offloaded.
_USABLE_MEMORY = 0.8


@dataclass(frozen=True)
class Tile(Extent):
    """One call of the decoder.

    `volume` [..., H, W] is the input, or None if the workers derive it from `options`. `noise` answers the decoder's
    draws in order; each tensor is [..., H, W] at some multiple of `size`.
    """

    volume: torch.Tensor | None
    noise: Sequence[torch.Tensor] = ()
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Shard:
    """What one worker has of a tile: share number `index` of `shares`, which is all of it if their count is 1."""

    volume: torch.Tensor | None
    options: dict[str, Any]
    shares: Shares
    index: int


def require_latent(latent: torch.Tensor, channels: int) -> None:
    """Refuse in the caller what would fail on the workers."""
    if latent.ndim != 5 or latent.shape[1] != channels or latent.numel() == 0:
        raise ValueError(
            f"This decoder takes a video latent [batch, {channels}, frames, height, width], not one of shape "
            f"{list(latent.shape)}. Check that the latent and the VAE belong to the same model."
        )


def most_workers(handle: ModelHandle) -> int:
    """That the user's layout lets a decode use."""
    return 1 if handle.parallel_config.layout == "single" else handle.size


@contextmanager
def decoded(
    handle: ModelHandle,
    layers: Layers,
    tiles: Sequence[Tile],
    footprint: Footprint,
    dtype: torch.dtype | None = None,
    **arguments: Any,
) -> Iterator[Iterator[torch.Tensor]]:
    """The outputs of `tiles`, in order, on the CPU, from the runner's `decode(ctx, plan, **arguments)`.

    Leaving early cancels.
    """
    layers.require_size(tile.size for tile in tiles)
    if handle.parallel_config.layout == "auto" and handle.size > 1:
        schedule = fastest(layers, tiles, footprint, *_measured(handle))
    else:
        schedule = all_workers(layers, tiles, most_workers(handle))
    working_bytes = int(schedule.most_cells * footprint.working_bytes)
    common = {
        "workers": schedule.workers,
        "shared": schedule.is_shared,
        "costs": [tile.cells for tile in tiles],
        "working_bytes": working_bytes,
        "note": _describe(schedule, handle.size),
    }
    plans = [common | _shards_of(tiles, schedule, rank) for rank in range(handle.size)]
    with closing(handle.stream("decode", {"plan": PerRank(plans), **arguments}, working_bytes=working_bytes)) as stream:
        del plans
        arrived = in_order(stream)
        outputs = (_join(arrived, each, dtype) for each in schedule.shares)
        yield outputs
        if next(outputs, None) is not None or next(arrived, None) is not None:
            raise RuntimeError("The tiling loop asked for fewer tiles than it had planned. Please report this.")


def taking_part(ctx: WorkerContext, plan: dict[str, Any]) -> WorkerContext | None:
    """On a worker: `ctx` among the ranks that `plan` uses, or None if this is not one of them."""
    ctx.note("decode", plan["note"])
    ctx.idle = ctx.group.rank >= plan["workers"]
    return None if ctx.idle else replace(ctx, group=ctx.group.subgroup(range(plan["workers"])))


def serve_tiles(
    ctx: WorkerContext, layers: Layers, plan: dict[str, Any], decode: Callable[[Shard], torch.Tensor]
) -> None:
    """With the job from `taking_part`: emit this rank's parts. `decode` returns [..., H, W], border included."""
    shards = plan["parts"]

    def compute(number: int, shares: Shares, index: int) -> torch.Tensor:
        shard = shards[number]
        volume = None if shard["volume"] is None else shard["volume"].to(ctx.device)
        with given_noise([plan["noise"][key] for key in shard["noise"]], ctx.device):
            return decode(Shard(volume, shard["options"], shares, index))

    def shares_of(number: int) -> Shares:
        return Shares(layers.levels, shards[number]["size"], shards[number]["grid"])

    if not plan["shared"]:
        # Several ranks must pass the same checkpoints, one for each tile. A lone one can be stopped at any layer.
        with before_each(layers.mixers if ctx.group.size == 1 else (), ctx.check_cancelled):
            run_tiles(ctx, plan["costs"], lambda number: compute(number, shares_of(number), 0))
        return
    sent = 0
    for number in range(len(shards)):
        shares, rank = shares_of(number), ctx.group.rank
        try:
            share = HaloExchange(ctx.group, ctx.check_cancelled, layers, shares).run(
                partial(compute, number, shares, rank)
            )
        except DoesNotFit:
            report_no_room(ctx)
            return
        if share is not None:
            ctx.emit((sent + rank, share))
        sent += shares.count
        del share


def _measured(handle: ModelHandle) -> tuple[Topology, int]:
    """What the workers measured when they started, and the bytes that a decode may take of the smallest device."""
    while (pool := handle.executor.live_pool) is None or not pool.ready:
        handle.call("rest")
    seats = [(worker.host, worker.device) for worker in pool.workers]
    room = min(worker.facts["total_memory"] // seats.count((worker.host, worker.device)) for worker in pool.workers)
    return Topology(**pool.workers[0].facts["machine"]), int(room * _USABLE_MEMORY)


def _describe(schedule: Schedule, pool_size: int) -> str:
    count, workers = len(schedule.shares), schedule.workers
    if schedule.is_shared:
        how = "seamless, in {} x {} shares".format(*schedule.shares[0].grid)
        return how if count == 1 else f"{count} tiles, each {how}"
    where = "one worker" if workers == 1 else f"{workers} workers"
    where += f" of {pool_size}" if workers < pool_size else ""
    return f"{count} tiles on {where}" if count > 1 else f"whole, on {where}"


def _shards_of(tiles: Sequence[Tile], schedule: Schedule, rank: int) -> dict[str, Any]:
    """Only what one rank needs. Noise that several of its tiles have in common crosses once."""
    shards: list[dict[str, Any]] = []
    noise: dict[int, torch.Tensor] = {}
    for tile, each, owner in zip(tiles, schedule.shares, schedule.owners, strict=True):
        shards.append({"size": tile.size, "grid": each.grid})
        if 0 <= (index := rank - owner) < each.count:
            noise |= {id(tensor): each.held_part(index, tensor) for tensor in tile.noise}
            volume = None if tile.volume is None else each.held_part(index, tile.volume)
            shards[-1] |= {"volume": volume, "noise": [id(tensor) for tensor in tile.noise], "options": tile.options}
    return {"parts": shards, "noise": noise}


def _join(arrived: Iterator[torch.Tensor], shares: Shares, dtype: torch.dtype | None) -> torch.Tensor:
    first = next(arrived)
    if shares.count == 1:
        return first.to(dtype or first.dtype)
    height, width = shares.owned(0, 0).shape
    whole = shares.whole(0).scaled(first.shape[-2] // height, first.shape[-1] // width)
    output = torch.empty((*first.shape[:-2], *whole.shape), dtype=dtype or first.dtype, device="cpu")
    for index in range(shares.count):
        shares.owned_part(index, output).copy_(next(arrived) if index else first)
    return output
