"""Which keys a query sees, in the token order of the whole sequence. Patterns know nothing of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol

import torch

from ..group import take
from .partial import Partial, nothing_seen

# Hides a key as surely as the dtype's minimum, and stays finite when a kernel scales it.
_HIDDEN = -3e4


class Attend(Protocol):
    """A kernel, with the soft cap decided, and log-sum-exp on where the exchange needs it. Tensors may be empty."""

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None = None, *, lse: bool = ...
    ) -> Partial: ...


class Pattern(Protocol):
    def __call__(
        self, attend: Attend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, queries: range, keys: range
    ) -> Partial:
        """Attention of the sequence's `queries` on its `keys`, for any heads.

        Either run may be empty, or start anywhere. Rows that see none of these keys are as in `nothing_seen`.
        """


def full(attend: Attend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, queries: range, keys: range) -> Partial:
    """Every query sees every key."""
    return attend(q, k, v)


@dataclass(frozen=True)
class Band:
    """A run of queries that sees a run of keys. `bias` is [batch or 1, 1, queries or 1, keys]."""

    queries: range
    keys: range
    bias: torch.Tensor | None = None


class Bands:
    """Consecutive bands that cover every query. No mask larger than a band's own is ever built."""

    def __init__(self, bands: Sequence[Band]) -> None:
        self._bands = bands

    def __call__(
        self, attend: Attend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, queries: range, keys: range
    ) -> Partial:
        parts = []
        for band in self._bands:
            rows, columns = _overlap(band.queries, queries), _overlap(band.keys, keys)
            if not rows:
                continue
            bias = band.bias if columns else None
            if bias is not None:
                bias = bias if bias.shape[2] == 1 else _cut(bias, 2, rows, band.queries)
                if columns != band.keys:  # a row may now hide every key
                    bias = _cut(bias, 3, columns, band.keys).clamp(min=_HIDDEN)
            seen_k, seen_v = _cut(k, 1, columns, keys), _cut(v, 1, columns, keys)
            parts.append(attend(_cut(q, 1, rows, queries), seen_k, seen_v, bias))
        if len(parts) <= 1:
            return parts[0] if parts else nothing_seen(q)
        sums = [part.lse for part in parts if part.lse is not None]
        return Partial(torch.cat([part.out for part in parts], 1), torch.cat(sums, 1) if sums else None)


def packed(lengths: Sequence[int]) -> Bands:
    """Samples of these lengths, one after another, that never see each other."""
    runs = [range(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]
    return Bands([Band(run, run) for run in runs])


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _cut(tensor: torch.Tensor, dim: int, part: range, whole: range) -> torch.Tensor:
    return take(tensor, dim, range(part.start - whole.start, part.stop - whole.start) if part else range(0))
