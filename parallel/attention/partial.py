"""Attention over some of the keys, and how such results combine."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Partial(NamedTuple):
    out: torch.Tensor  # [batch, queries, heads, dim]
    lse: torch.Tensor | None  # [batch, queries, heads] in float32; -inf, beside a zero output, where no key was seen


def nothing_seen(q: torch.Tensor, lse: bool = True) -> Partial:
    """The result for queries that see no key."""
    return Partial(q.new_zeros(q.shape), q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32) if lse else None)


def merge(first: Partial | None, second: Partial) -> Partial:
    """The result over both sets of keys, in float32."""
    if first is None:
        return second
    assert first.lse is not None and second.lse is not None
    # Where neither saw a key the difference is NaN; both outputs are zero there, so any weight serves.
    weight = torch.sigmoid(second.lse - first.lse).nan_to_num_(0.0).unsqueeze(-1)
    return Partial(torch.lerp(first.out.float(), second.out.float(), weight), torch.logaddexp(first.lse, second.lse))


def merge_stacked(outs: torch.Tensor, lses: torch.Tensor) -> torch.Tensor:
    """The output over all keys, from results [count, ..., dim] and [count, ..., 1]: four launches at any count."""
    return (outs * lses.softmax(0).nan_to_num_(0.0)).sum(0)


def with_sinks(partial: Partial, sinks: torch.Tensor) -> torch.Tensor:
    """Add logits [count, heads] whose values are zero to a finished softmax."""
    assert partial.lse is not None
    return partial.out * torch.sigmoid(partial.lse - sinks.float().logsumexp(0)).unsqueeze(-1)
