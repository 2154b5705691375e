"""The Ulysses exchange: from some tokens of all heads to all tokens of some heads, and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ..group import Group, Pending, split_evenly, take
from .scratch import Scratch

# (q, k, v, which query heads these are) -> out
Compute = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, range], torch.Tensor]


def ulysses(
    group: Group,
    lengths: Sequence[int],
    shares: Sequence[range],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    compute: Compute,
    chunks: int,
    scratch: Scratch,
) -> torch.Tensor:
    """Rank r brings `lengths[r]` tokens, runs `compute` on the heads `shares[r]`, and gets its tokens' results back.

    Each rank's heads are cut into `chunks`; one chunk travels while another is computed. A chunk takes two
    collectives, with Q, K and V in one message. Messages are [tokens, batch, heads, dim], so that the pieces from
    all ranks land side by side as the whole sequence.
    """
    batch, own, num_heads, dim = q.shape
    ratio = num_heads // k.shape[2]
    chunks = max(1, min(chunks, max(map(len, shares))))
    # heads[chunk][rank]
    heads = [[_shift(split_evenly(len(s), chunks)[chunk], s.start) for s in shares] for chunk in range(chunks)]

    def scatter(chunk: int) -> tuple[Pending, torch.Tensor]:
        mine = heads[chunk][group.rank]
        width = len(mine) + 2 * len(_kv_heads(mine, ratio))
        whole = scratch.get(("in", chunk), (sum(lengths), batch, width, dim), q)
        recvs, sends = dict(enumerate(whole.split(list(lengths)))), {}
        for peer, run in enumerate(heads[chunk]):
            shared = _kv_heads(run, ratio)
            parts = [t.transpose(0, 1) for t in (take(q, 2, run), take(k, 2, shared), take(v, 2, shared))]
            if peer == group.rank:
                torch.cat(parts, 2, out=recvs.pop(peer))
            else:
                message = scratch.get(("out", chunk, peer), (own, batch, len(run) + 2 * len(shared), dim), q)
                sends[peer] = torch.cat(parts, 2, out=message)
        return group.exchange(sends, recvs, "ulysses_in"), whole

    returning = []
    arriving = scatter(0)
    for chunk in range(chunks):
        pending, whole = arriving
        if chunk + 1 < chunks:
            arriving = scatter(chunk + 1)
        pending.wait()
        mine = heads[chunk][group.rank]
        result = compute(*_unpack(whole.transpose(0, 1), mine, ratio), mine).to(q.dtype).transpose(0, 1)
        pieces = [scratch.get(("back", chunk, p), (own, batch, len(r), dim), q) for p, r in enumerate(heads[chunk])]
        sends = dict(enumerate(result.split(list(lengths))))
        returning.append((group.exchange(sends, dict(enumerate(pieces)), "ulysses_out"), pieces))
    for pending, _ in returning:
        pending.wait()
    return torch.cat([pieces[peer].transpose(0, 1) for peer in range(group.size) for _, pieces in returning], 2)


def _shift(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)


def _kv_heads(heads: range, ratio: int) -> range:
    """The K/V heads that these query heads read. Where a cut falls inside a group, both sides get its head."""
    return range(heads.start // ratio, (heads.stop - 1) // ratio + 1) if heads else range(0)


def _unpack(whole: torch.Tensor, heads: range, ratio: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    shared = _kv_heads(heads, ratio)
    q, k, v = whole.split([len(heads), len(shared), len(shared)], 2)
    if len(shared) > 1 and (heads.start % ratio or heads.stop % ratio):  # groups of unequal size: one K/V head each
        k, v = (t.repeat_interleave(ratio, 2).narrow(2, heads.start % ratio, len(heads)) for t in (k, v))
    return q, k, v
