"""The worker's side of a decode, for every VAE: computing this rank's shards, and sending each as it is done."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypedDict

import torch
from torch import nn

from ...parallel import memory
from ...parallel.decode.frames import Address, open_frames
from ...parallel.decode.halo import DoesNotFit, HaloExchange, Step
from ...parallel.decode.layers import Layers
from ...parallel.decode.noise import given_noise
from ...parallel.decode.shares import Shares
from ...parallel.hooks import before_each
from ...parallel.packet import map_leaves, to_device
from ...parallel.weights.inventory import ModelWeights
from ...parallel.weights.manager import WeightManager
from ...workers.worker.context import ModelRunner, WorkerContext


class ShardPlan(TypedDict):
    size: tuple[int, int]  # of the whole tile
    grid: tuple[int, int]  # of its shares
    speeds: tuple[float, ...]  # that those follow
    owner: int  # the rank that has the first share
    cells: int
    volume: torch.Tensor | None  # this and the rest are filled in only for ranks that hold a share
    noise: list[int]
    options: dict[str, Any]
    frames: Address | None  # of the whole tile's output, if the caller has a place for it


class RankPlan(TypedDict):
    workers: int  # so many of the first ranks take part
    shared: bool  # all of them work on each tile
    working: int  # bytes
    shards: list[ShardPlan]
    noise: dict[int, torch.Tensor]


@dataclass(frozen=True)
class Shard:
    """What one worker has of a tile: share number `index` of `shares`, which is all of it if their count is 1."""

    on_host: torch.Tensor | None  # the input
    options: dict[str, Any]
    shares: Shares
    index: int
    device: torch.device
    place: torch.Tensor | None = None  # for its output without the halo, in the caller's memory

    @cached_property
    def volume(self) -> torch.Tensor:
        return to_device(self.on_host, self.device)


DecodeShard = Callable[[Shard], torch.Tensor]  # returns [..., H, W] with the halo, or IN_PLACE if it has filled `place`
IN_PLACE = torch.empty(0, device="cpu")
Scripts = Callable[[str], list[Step]]  # by a tile's description; empty until such a tile has been decoded
_SCRIPTS_KEPT = 32


class DecoderRunner(ModelRunner, ABC):
    """A VAE's subclass builds its decoder, gives it to `hold`, and says in `prepare` how to decode a shard."""

    @abstractmethod
    def prepare(self, ctx: WorkerContext, plan: RankPlan, arguments: dict[str, Any]) -> tuple[Layers, DecodeShard]:
        """The layers that the tiles go through, and the function for a shard. Called on all ranks that take part."""

    def hold(self, ctx: WorkerContext, decoder: nn.Module, dtype: torch.dtype) -> None:
        """Take a decoder whose weights are mapped from a file or a message, so that offloading copies nothing."""
        self.decoder: Any = decoder.eval().requires_grad_(False)
        weights = ModelWeights(decoder, dtype_of=lambda _, stored: dtype if stored.is_floating_point() else None)
        self.weights = WeightManager(ctx.group, weights)
        self._scripts: Scripts = lru_cache(_SCRIPTS_KEPT)(lambda _: [])

    @property
    def held_bytes(self) -> int:
        return self.weights.held_bytes

    @property
    def missing_bytes(self) -> int:
        return self.weights.budget(0).whole - self.held_bytes

    def offload(self, num_bytes: int | None = None) -> None:
        self.weights.evict(num_bytes)

    def rest(self, ctx: WorkerContext) -> int:
        """Hand unused memory back, and say how many bytes this worker still holds."""
        memory.give_back(ctx.device)
        return memory.used_bytes(ctx.device)

    def decode(self, ctx: WorkerContext, plan: RankPlan, **arguments: Any) -> None:
        """Emit this rank's shards."""
        ctx.idle = ctx.group.rank >= plan["workers"]
        if ctx.idle:
            return
        ctx = replace(ctx, group=ctx.group.subgroup(range(plan["workers"])))
        ctx.make_room(self.missing_bytes + plan["working"])
        self.weights.place(ctx.room(self.held_bytes))
        try:
            _serve(ctx, plan, self._scripts, *self.prepare(ctx, plan, arguments))
        except DoesNotFit:
            _report_no_room(ctx)


def _serve(ctx: WorkerContext, plan: RankPlan, scripts: Scripts, layers: Layers, decode_shard: DecodeShard) -> None:
    shards, rank = plan["shards"], ctx.group.rank
    all_shares = [Shares(layers.levels, shard["size"], shard["grid"], shard["speeds"]) for shard in shards]

    own_cells = sum(
        shard["cells"] * shares.part(rank - shard["owner"])
        for shard, shares in zip(shards, all_shares, strict=True)
        if 0 <= rank - shard["owner"] < shares.count
    )
    ctx.start_timing(own_cells / ctx.topology.speed(rank))  # only its proportion between the ranks counts

    def run_shard(shard: Shard, noise: list[int]) -> torch.Tensor:
        with given_noise([plan["noise"][key] for key in noise], ctx.device):
            return decode_shard(shard)

    def in_step(run: Callable[[], torch.Tensor], sent: ShardPlan, shares: Shares) -> torch.Tensor | None:
        sizes = map_leaves(sent | {"noise": [], "frames": None}, lambda leaf: getattr(leaf, "shape", leaf))
        script, halos = scripts(repr(sizes)), HaloExchange(ctx.group, ctx.check_cancelled, layers, shares)
        output = halos.run(run, script, partial(_report_no_room, ctx))
        script[:] = halos.steps
        return output

    def compute(index: int, number: int) -> torch.Tensor:
        """What goes to the caller of share `index` of a tile."""
        sent, shares = shards[number], all_shares[number]
        frames = open_frames(sent["frames"]) if sent["frames"] and ctx.roots is None else None
        place = None if frames is None else shares.owned_part(index, frames)
        run = partial(
            run_shard, Shard(sent["volume"], sent["options"], shares, index, ctx.device, place), sent["noise"]
        )
        output = in_step(run, sent, shares) if plan["shared"] else run()
        if output is None or place is None or output is IN_PLACE:
            return IN_PLACE if output is None else output
        place.copy_(output)
        return IN_PLACE

    if not plan["shared"]:
        # Several ranks must pass the same checkpoints, one for each tile. A lone one can be stopped at any layer.
        with before_each(layers.mixers if ctx.group.size == 1 else (), ctx.check_cancelled):
            run_tiles(ctx, [shard["owner"] for shard in shards], partial(compute, 0))
        return
    first = 0
    for number, shares in enumerate(all_shares):
        share = compute(rank, number)
        if rank < shares.count:
            ctx.emit((first + rank, share))
        first += shares.count
        del share


def run_tiles(ctx: WorkerContext, owners: Sequence[int], compute: Callable[[int], torch.Tensor]) -> None:
    """On a worker: emit `compute(index)` for the tiles that this rank owns. Nothing is kept."""
    for index, owner in enumerate(owners):
        ctx.check_cancelled()
        if owner == ctx.group.rank:
            try:
                ctx.emit((index, compute(index)))
            except Exception as error:
                if not memory.is_out_of_memory(error):
                    raise
                _report_no_room(ctx)
                return


def _report_no_room(ctx: WorkerContext) -> None:
    """Make the caller raise DoesNotFit. An error on one rank alone would end the pool, and lose its weights."""
    ctx.emit((0, None))


def in_order(emitted: Iterable[tuple[int, tuple[int, torch.Tensor | None]]]) -> Iterator[torch.Tensor]:
    """In the caller: the tiles of a `ModelHandle.stream` in plan order, so that no sum depends on their arrival."""
    early: dict[int, torch.Tensor] = {}
    due = 0
    for rank, (index, tile) in emitted:
        if tile is None:
            raise DoesNotFit(f"Splitreel rank {rank} ran out of memory while decoding. Use smaller tiles.")
        early[index] = tile
        while due in early:
            yield early.pop(due)
            due += 1
    assert not early, f"tile {due} never came"
