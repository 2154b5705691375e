"""The ring exchange: queries stay where they are, and every other rank's keys come to visit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from ..group import Group, Pending, split_evenly, take
from .scratch import Scratch

# (what travelled, the tokens that it belongs to) -> k, v
Unpack = Callable[[torch.Tensor, range], tuple[torch.Tensor, torch.Tensor]]


class Ring:
    """Passes `payload` [batch, tokens, ...] round. The first transfer starts at once, behind the caller's own work.

    In step s a rank sends its own payload s places on. That moves as many bytes as forwarding would, and no step
    waits for the one before. A payload travels in `chunks` runs of tokens, so work can start on the first.
    """

    def __init__(
        self, group: Group, runs: Sequence[range], payload: torch.Tensor, unpack: Unpack, chunks: int, scratch: Scratch
    ) -> None:
        self._group, self._runs, self._unpack, self._chunks, self._scratch = group, runs, unpack, chunks, scratch
        self._pieces = [take(payload, 1, run).contiguous() for run in split_evenly(payload.shape[1], chunks)]
        self._arriving = self._start(1)

    def visitors(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, range]]:
        """The other ranks' K and V, each valid until the next is asked for, with the tokens that they belong to."""
        for step in range(1, self._group.size):
            arriving, self._arriving = self._arriving, self._start(step + 1)
            for pending, payload, tokens in arriving:
                pending.wait()
                if tokens and payload.numel():
                    yield (*self._unpack(payload, tokens), tokens)

    def _start(self, step: int) -> list[tuple[Pending, torch.Tensor, range]]:
        group = self._group
        if step >= group.size:
            return []
        target, source = (group.rank + step) % group.size, (group.rank - step) % group.size
        theirs, arriving = self._runs[source], []
        for index, (piece, run) in enumerate(zip(self._pieces, split_evenly(len(theirs), self._chunks), strict=True)):
            landing = self._scratch.get(("ring", step % 2, index), (piece.shape[0], len(run), *piece.shape[2:]), piece)
            pending = group.exchange({target: piece}, {source: landing}, "ring")
            arriving.append((pending, landing, theirs[run.start : run.stop]))
        return arriving
