"""Attention over a sequence whose tokens are spread over ranks."""

from __future__ import annotations

from functools import partial

import torch

from ..group import take
from ..layout import Mesh
from .chooser import Kernels
from .partial import merge, merge_stacked, with_sinks
from .patterns import Pattern, full
from .ring import Ring, Unpack
from .scratch import Scratch
from .ulysses import ulysses


class SplitAttention:
    """One model call's attention. Make one per call and use it in every block.

    The `num_tokens` tokens are cut into consecutive `runs`, one per rank of `mesh.sequence`; this rank holds `own`.
    Tensors are [batch, own tokens, heads, dim]. A rank may hold no tokens and get no heads.
    """

    def __init__(self, mesh: Mesh, num_tokens: int, kernels: Kernels) -> None:
        self.mesh, self.kernels = mesh, kernels
        self.runs = mesh.token_runs(num_tokens)
        self.own = self.runs[mesh.sequence.rank]
        width = mesh.ulysses.size
        # What each member of a ring holds once Ulysses has joined its neighbours' runs.
        self._segments = [
            range(self.runs[first].start, self.runs[first + width - 1].stop)
            for first in range(0, len(self.runs), width)
        ]
        self._lengths = [len(run) for run in self.runs[mesh.ring.rank * width :][:width]]
        self._scratch = Scratch()

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        pattern: Pattern = full,
        *,
        sinks: torch.Tensor | None = None,
        softcap: float | None = None,
        relay: Ring | None = None,
    ) -> torch.Tensor:
        """Self-attention for this rank's tokens. `sinks` are [count, heads]; `relay` comes from `start_relay`."""
        mesh, chunks = self.mesh, self.mesh.layout.chunks
        segment = self._segments[mesh.ring.rank]
        attend = partial(self.kernels, lse=mesh.ring.size > 1 or sinks is not None, softcap=softcap)

        def compute(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, heads: range) -> torch.Tensor:
            if not heads:
                return q
            ring = relay
            if ring is None and mesh.ring.size > 1:
                pieces = chunks if mesh.ulysses.size == 1 else 1
                ring = Ring(mesh.ring, self._segments, torch.cat([k, v], 2), _halves, pieces, self._scratch)
            result = pattern(attend, q, k, v, segment, segment)
            for their_k, their_v, tokens in ring.visitors() if ring else ():
                result = merge(result, pattern(attend, q, their_k, their_v, segment, tokens))
            return (result.out if sinks is None else with_sinks(result, take(sinks, 1, heads))).to(q.dtype)

        if mesh.ulysses.size == 1:
            return compute(q, k, v, range(q.shape[2]))
        return ulysses(mesh.ulysses, self._lengths, mesh.head_runs(q.shape[2]), q, k, v, compute, chunks, self._scratch)

    def start_relay(self, inputs: torch.Tensor, project: Unpack) -> Ring | None:
        """Where the layout relays, start passing the attention layer's `inputs` round the ring in place of K and V.

        That halves the bytes and starts before the projections, at the cost of `project` computing the visitors'
        K and V again on every rank. `inputs` must stay unchanged until the attention call has returned.
        """
        if not self.mesh.layout.relay:
            return None
        return Ring(self.mesh.ring, self._segments, inputs, project, self.mesh.layout.chunks, self._scratch)

    def replicated(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Attention of queries that every rank holds on the split keys. No key or value travels.

        Every rank merges the same numbers in the same order, so all get the same bits.
        """
        group = self.mesh.sequence
        mine = self.kernels(q, k, v, lse=group.size > 1)
        if mine.lse is None:
            return mine.out
        stacked = mine.lse.new_empty(group.size, *mine.lse.shape, q.shape[-1] + 1)
        message = torch.cat([mine.out, mine.lse.unsqueeze(-1)], -1, out=stacked[group.rank])
        places = {peer: place for peer, place in enumerate(stacked) if peer != group.rank}
        group.exchange(dict.fromkeys(places, message), places, "replicated").wait()
        return merge_stacked(stacked[..., :-1], stacked[..., -1:]).to(q.dtype)

    def gather(self, tensor: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """All ranks' tokens of `tensor`, on every rank."""
        return self.mesh.sequence.all_gather(tensor, dim, [len(run) for run in self.runs], "gather")


def _halves(payload: torch.Tensor, _tokens: range) -> tuple[torch.Tensor, torch.Tensor]:
    k, v = payload.chunk(2, 2)
    return k, v
