"""A decode as a list of pieces, each one call of the decoder: a whole video, or a tile of one.

The caller deals the pieces out (`decoded`), and the workers compute them (`serve_pieces`). Where that keeps all busy,
each piece goes to one worker. Otherwise, as with a whole video or two tiles on eight workers, all workers share each
piece and exchange its borders. The values are the same either way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from ...parallel.decode.halo import Borders, DoesNotFit
from ...parallel.decode.layers import Layers
from ...parallel.decode.noise import given_noise
from ...parallel.decode.schedule import Extent, Footprint, Schedule, all_workers, fastest
from ...parallel.decode.shares import Shares
from ...parallel.hooks import before_each
from ...parallel.planner import Machine
from ...workers.caller.model_handle import PerRank, Remote
from ...workers.worker.context import Job
from .tiles import in_order, report_no_room, run_tiles

# Of a device, beside the decoder's weights and whatever cannot be offloaded.
_USABLE_MEMORY = 0.8


@dataclass(frozen=True)
class Piece(Extent):
    """One call of the decoder.

    `volume` [..., H, W] is the input, or None if the workers derive it from `options`. `noise` answers the decoder's
    draws in order; each tensor is [..., H, W] at some multiple of `size`.
    """

    volume: torch.Tensor | None
    noise: Sequence[torch.Tensor] = ()
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Part:
    """What one worker has of a piece: share number `index` of `shares`, which is all of it if their count is 1."""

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


def most_workers(remote: Remote) -> int:
    """That the user's layout lets a decode use."""
    return 1 if remote.placement.layout == "single" else remote.size


@contextmanager
def decoded(
    remote: Remote,
    layers: Layers,
    pieces: Sequence[Piece],
    footprint: Footprint,
    dtype: torch.dtype | None = None,
    **arguments: Any,
) -> Iterator[Iterator[torch.Tensor]]:
    """The outputs of `pieces`, in order, on the CPU, from the resident's `decode(job, plan, **arguments)`.

    Leaving early cancels.
    """
    layers.require_size(piece.size for piece in pieces)
    if remote.placement.layout == "auto" and remote.size > 1:
        schedule = fastest(layers, pieces, footprint, *_measured(remote))
    else:
        schedule = all_workers(layers, pieces, most_workers(remote))
    working_bytes = int(schedule.most_cells * footprint.working_bytes)
    common = {
        "workers": schedule.workers,
        "shared": schedule.is_shared,
        "costs": [piece.cells for piece in pieces],
        "working_bytes": working_bytes,
        "note": _describe(schedule, remote.size),
    }
    plans = [common | _parts_of(pieces, schedule, rank) for rank in range(remote.size)]
    with closing(remote.stream("decode", {"plan": PerRank(plans), **arguments}, working_bytes=working_bytes)) as stream:
        del plans
        tiles = in_order(stream)
        outputs = (_join(tiles, each, dtype) for each in schedule.shares)
        yield outputs
        if next(outputs, None) is not None or next(tiles, None) is not None:
            raise RuntimeError("The tiling loop asked for fewer tiles than it had planned. Please report this.")


def taking_part(job: Job, plan: dict[str, Any]) -> Job | None:
    """On a worker: `job` among the ranks that `plan` uses, or None if this is not one of them."""
    job.note("decode", plan["note"])
    job.idle = job.group.rank >= plan["workers"]
    return None if job.idle else replace(job, group=job.group.subgroup(range(plan["workers"])))


def serve_pieces(job: Job, layers: Layers, plan: dict[str, Any], decode: Callable[[Part], torch.Tensor]) -> None:
    """With the job from `taking_part`: emit this rank's parts. `decode` returns [..., H, W], border included."""
    parts = plan["parts"]

    def compute(number: int, shares: Shares, index: int) -> torch.Tensor:
        part = parts[number]
        volume = None if part["volume"] is None else part["volume"].to(job.device)
        with given_noise([plan["noise"][key] for key in part["noise"]], job.device):
            return decode(Part(volume, part["options"], shares, index))

    def shares_of(number: int) -> Shares:
        return Shares(layers.levels, parts[number]["size"], parts[number]["grid"])

    if not plan["shared"]:
        # Several ranks must pass the same checkpoints, one for each tile. A lone one can be stopped at any layer.
        with before_each(layers.mixers if job.group.size == 1 else (), job.checkpoint):
            run_tiles(job, plan["costs"], lambda number: compute(number, shares_of(number), 0))
        return
    sent = 0
    for number in range(len(parts)):
        shares, rank = shares_of(number), job.group.rank
        try:
            share = Borders(job.group, job.checkpoint, layers, shares).run(partial(compute, number, shares, rank))
        except DoesNotFit:
            report_no_room(job)
            return
        if share is not None:
            job.emit((sent + rank, share))
        sent += shares.count
        del share


def _measured(remote: Remote) -> tuple[Machine, int]:
    """What the workers measured when they started, and the bytes that a decode may take of the smallest device."""
    while (pool := remote.crew.live_pool) is None or not pool.ready:
        remote.call("rest")
    seats = [(member.host, member.device) for member in pool.members]
    room = min(member.facts["total_memory"] // seats.count((member.host, member.device)) for member in pool.members)
    return Machine(**pool.members[0].facts["machine"]), int(room * _USABLE_MEMORY)


def _describe(schedule: Schedule, pool_size: int) -> str:
    count, workers = len(schedule.shares), schedule.workers
    if schedule.is_shared:
        how = "seamless, in {} x {} shares".format(*schedule.shares[0].grid)
        return how if count == 1 else f"{count} tiles, each {how}"
    where = "one worker" if workers == 1 else f"{workers} workers"
    where += f" of {pool_size}" if workers < pool_size else ""
    return f"{count} tiles on {where}" if count > 1 else f"whole, on {where}"


def _parts_of(pieces: Sequence[Piece], schedule: Schedule, rank: int) -> dict[str, Any]:
    """Only what one rank needs. Noise that several of its tiles have in common crosses once."""
    parts: list[dict[str, Any]] = []
    noise: dict[int, torch.Tensor] = {}
    for piece, each, owner in zip(pieces, schedule.shares, schedule.owners, strict=True):
        parts.append({"size": piece.size, "grid": each.grid})
        if 0 <= (index := rank - owner) < each.count:
            noise |= {id(tensor): each.held_part(index, tensor) for tensor in piece.noise}
            volume = None if piece.volume is None else each.held_part(index, piece.volume)
            parts[-1] |= {"volume": volume, "noise": [id(tensor) for tensor in piece.noise], "options": piece.options}
    return {"parts": parts, "noise": noise}


def _join(tiles: Iterator[torch.Tensor], shares: Shares, dtype: torch.dtype | None) -> torch.Tensor:
    first = next(tiles)
    if shares.count == 1:
        return first.to(dtype or first.dtype)
    height, width = shares.owned(0, 0).shape
    whole = shares.whole(0).scaled(first.shape[-2] // height, first.shape[-1] // width)
    output = torch.empty((*first.shape[:-2], *whole.shape), dtype=dtype or first.dtype, device="cpu")
    for index in range(shares.count):
        shares.owned_part(index, output).copy_(next(tiles) if index else first)
    return output
