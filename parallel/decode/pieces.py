"""A decode as a list of pieces, each one call of the decoder: a whole video, or a tile of one.

The caller deals the pieces out (`decoded`), and the workers compute them (`serve_pieces`). Where that keeps all busy,
each piece goes to one worker. Otherwise, as with a whole video or two tiles on eight workers, all workers share each
piece and exchange its borders. The values are the same either way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..workers.remote import PerRank, Remote
from ..workers.resident import Job
from .borders import Borders
from .layers import Layers
from .noise import given_noise
from .shares import Shares
from .tiles import DoesNotFit, assign, in_order, report_no_room, run_tiles

# Sharing a piece must gain this much to be worth a wait for the other ranks at every layer.
_SHARING_COST = 1.1


@dataclass(frozen=True)
class Piece:
    """`size` is the input's (height, width), and `frames` the output's length.

    `volume` [..., H, W] is the input, or None if the workers derive it from `options`. `noise` answers the decoder's
    draws in order; each tensor is [..., H, W] at some multiple of `size`.
    """

    size: tuple[int, int]
    frames: int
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


@contextmanager
def decoded(
    remote: Remote,
    layers: Layers,
    pieces: Sequence[Piece],
    bytes_per_position: float,
    dtype: torch.dtype | None = None,
    **arguments: Any,
) -> Iterator[Iterator[torch.Tensor]]:
    """The outputs of `pieces`, in order, on the CPU, from the resident's `decode(job, plan, **arguments)`.

    `bytes_per_position` estimates a worker's memory per output frame and input position. Leaving early cancels.
    """
    layers.require_size(piece.size for piece in pieces)
    costs = [piece.frames * math.prod(piece.size) for piece in pieces]
    owners = assign(costs, remote.size)
    sharers = layers.most_sharers(remote.size)
    best = {size: Shares.best(layers.levels, size, sharers) for size in {piece.size for piece in pieces}}
    shares = [best[piece.size] for piece in pieces]
    busiest = max(sum(c for c, owner in zip(costs, owners, strict=True) if owner == rank) for rank in set(owners))
    loads = [cost * each.load for cost, each in zip(costs, shares, strict=True)]
    shared = sum(loads) * _SHARING_COST < busiest
    if not shared:
        shares, loads = [Shares(layers.levels, piece.size, (1, 1)) for piece in pieces], list(costs)
    working_bytes = int(max(loads) * bytes_per_position)
    common = {"shared": shared, "costs": costs, "working_bytes": working_bytes}
    plans = []
    for rank in range(remote.size):
        indices = [rank if shared else 0 if owner == rank else None for owner in owners]
        plans.append(common | _parts_of(pieces, shares, indices))
    with closing(remote.stream("decode", {"plan": PerRank(plans), **arguments}, working_bytes=working_bytes)) as stream:
        del plans
        tiles = in_order(stream)
        outputs = (_join(tiles, each, dtype) for each in shares)
        yield outputs
        if next(outputs, None) is not None or next(tiles, None) is not None:
            raise RuntimeError("The tiling loop asked for fewer tiles than it had planned. Please report this.")


def serve_pieces(job: Job, layers: Layers, plan: dict[str, Any], decode: Callable[[Part], torch.Tensor]) -> None:
    """On a worker: compute this rank's part of `plan` and emit it. `decode` returns [..., H, W], border included."""
    parts = plan["parts"]

    def compute(number: int, shares: Shares, index: int) -> torch.Tensor:
        part = parts[number]
        volume = None if part["volume"] is None else part["volume"].to(job.device)
        with given_noise([plan["noise"][key] for key in part["noise"]], job.device):
            return decode(Part(volume, part["options"], shares, index))

    def shares_of(number: int) -> Shares:
        return Shares(layers.levels, parts[number]["size"], parts[number]["grid"])

    if not plan["shared"]:
        how = f"{len(parts)} tiles on {min(len(parts), job.group.size)} workers"
        job.note("decode", how if len(parts) > 1 else "whole, on one worker")
        run_tiles(job, plan["costs"], lambda number: compute(number, shares_of(number), 0))
        return
    how = "seamless, in {} x {} shares".format(*parts[0]["grid"])
    job.note("decode", how if len(parts) == 1 else f"{len(parts)} tiles, each {how}")
    sent = 0
    for number in range(len(parts)):
        shares, rank = shares_of(number), job.group.rank
        try:
            share = Borders(job, layers, shares).run(partial(compute, number, shares, rank))
        except DoesNotFit:
            report_no_room(job)
            return
        if share is not None:
            job.emit((sent + rank, share))
        sent += shares.count
        del share


def _parts_of(pieces: Sequence[Piece], shares: Sequence[Shares], indices: Sequence[int | None]) -> dict[str, Any]:
    """Only what one rank needs. Noise that several of its tiles have in common crosses once."""
    parts: list[dict[str, Any]] = []
    noise: dict[int, torch.Tensor] = {}
    for piece, each, index in zip(pieces, shares, indices, strict=True):
        parts.append({"size": piece.size, "grid": each.grid})
        if index is not None and index < each.count:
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
