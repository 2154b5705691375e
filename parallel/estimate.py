"""How long a call takes under a layout: each rank's arithmetic and memory traffic, the link, and the launches.

`benchmarks/replay.py` checks these formulas against the operations that a call really makes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from .group import split_evenly
from .layout import Layout
from .topology import Topology

# Vectors of the model's width that are read or written for each token: to pack Ulysses' messages and join the results,
# to pack a ring's payload, to merge one visitor's result in float32, and to normalise and rotate a relayed key.
_ULYSSES_PASSES, _RING_PASSES, _MERGE_PASSES, _RELAY_PASSES = 9, 7, 10, 6
# Launches for one piece of a ring, and further ones where it is relayed.
_MERGE_LAUNCHES, _RELAY_LAUNCHES = 7, 11


@dataclass(frozen=True)
class Workload:
    """One call of a transformer."""

    batch: int
    tokens: int  # those that are split, per sample
    heads: int
    head_dim: int
    blocks: int
    token_flops: float  # per token and block, outside self-attention's scores
    element_size: int
    kv_heads: int | None = None
    keys: int | None = None  # seen by each query, where that is not all tokens
    replicated_flops: float = 0.0  # per sample and block, done by every rank that shares the sample
    token_passes: float = 0.0  # vectors of the model's width that norms and the like move, per token and block
    launches: int = 0  # per block, unsplit
    can_relay: bool = False  # the model offers `start_relay` a projection
    lse_slowdown: float = 1.0  # of the kernel that a ring needs, against the one that is used otherwise
    needs_all: bool = False  # no worker may idle, because each holds weights that the others need
    can_split_batch: bool = True
    calls_each_block_once: bool = True  # and not as often as some patch likes
    gathers: int = 0  # of all tokens, in the whole call

    def own_tokens(self, layout: Layout) -> int:
        """That a rank needs memory for, over all of its samples."""
        return math.ceil(self.batch / layout.batch) * layout.held_tokens(self.tokens)


@dataclass(frozen=True)
class Estimate:
    seconds: float
    bytes_sent: float  # by the worker that sends most
    link_seconds: float  # that those take, hidden or not
    busy_seconds: tuple[float, ...]  # by place: the time that it computes, without its waits
    is_launch_bound: bool  # the host cannot queue work as fast as the devices finish it


class _Part(NamedTuple):
    """One rank's part of one block."""

    scores: float  # seconds in self-attention
    rest: float  # seconds elsewhere
    ulysses_bytes: float  # for each of its two exchanges, the more of what leaves and what arrives
    ring_bytes: float
    sent: float
    others: int  # tokens of its samples that other ranks hold


def estimate(layout: Layout, work: Workload, topology: Topology) -> Estimate:
    """The time of one call, with all weights on the devices."""
    span = layout.ring * layout.ulysses
    parts = [part for group in range(layout.batch) for part in _parts(layout, group, work, topology)]
    slowest = _Part(*map(max, zip(*parts, strict=True)))
    ulysses_speed, _ = topology.link(layout.ranks, layout.ulysses)
    ring_speed, latency = topology.link(layout.ranks, span)
    ulysses_seconds, ring_seconds = slowest.ulysses_bytes / ulysses_speed, slowest.ring_bytes / ring_speed

    # Ulysses cannot hide its first chunk's way in or its last one's way out. A ring hides behind all but the work
    # on its last visitor.
    exposed = ulysses_seconds / max(1, min(layout.chunks, *map(len, layout.head_runs(work.heads))))
    tail = slowest.scores / (layout.ring * _ring_pieces(layout)) if layout.ring > 1 else 0.0
    attention = exposed + max(slowest.scores, ulysses_seconds - exposed + ring_seconds + tail)
    if not topology.overlaps:
        attention = slowest.scores + ulysses_seconds + ring_seconds

    collectives = (2 * (layout.ulysses > 1) + layout.ring - 1) * layout.chunks + (span > 1)
    on_device = attention + slowest.rest
    on_host = (work.launches + _extra_launches(layout)) * topology.launch_seconds + collectives * latency
    block = max(on_device + min(collectives, 3) * latency, on_host) if topology.queues else on_device + on_host

    gathered_bytes = work.gathers * slowest.others * work.heads * work.head_dim * work.element_size
    gather_seconds = gathered_bytes / ring_speed + 2 * work.gathers * latency * (span > 1)
    return Estimate(
        seconds=work.blocks * block + gather_seconds,
        bytes_sent=work.blocks * slowest.sent + gathered_bytes,
        link_seconds=work.blocks * (ulysses_seconds + ring_seconds) + gather_seconds,
        busy_seconds=tuple(work.blocks * (part.scores + part.rest) for part in parts),
        is_launch_bound=on_host > on_device,
    )


def _parts(layout: Layout, group: int, work: Workload, topology: Topology) -> list[_Part]:
    """For the ranks of one batch group."""
    samples, size, neighbours = len(split_evenly(work.batch, layout.batch)[group]), work.element_size, layout.ulysses
    tokens = [samples * len(run) for run in layout.token_runs(work.tokens, group)]
    heads = layout.head_runs(work.heads, group)
    width, kv_width = work.heads * work.head_dim, (work.kv_heads or work.heads) * work.head_dim
    parts = []
    for place, own in enumerate(tokens):
        rank = layout.ranks[group * len(tokens) + place]
        speed, vector_seconds = topology.speed(rank), width * size / topology.memory_rate(rank)
        head_share = len(heads[place % neighbours]) / work.heads
        queries = sum(tokens[place - place % neighbours :][:neighbours])
        visitors = sum(tokens) - queries

        scores = 4 * queries * (work.keys or work.tokens) * width * head_share / speed
        if layout.ring > 1:
            merging = _RING_PASSES + _MERGE_PASSES * (layout.ring - 1) * _ring_pieces(layout)
            scores = scores * work.lse_slowdown + queries * head_share * merging * vector_seconds
        if layout.relay:
            scores += visitors * (4 * width * kv_width / speed + _RELAY_PASSES * vector_seconds)
        rest = (own * work.token_flops + samples * work.replicated_flops) / speed
        rest += own * (work.token_passes + _ULYSSES_PASSES * (neighbours > 1)) * vector_seconds

        leaving, arriving = own * (1 - head_share), (queries - own) * head_share
        payload = (width if layout.relay else 2 * kv_width * head_share) * size
        passed_round = queries * (layout.ring - 1)
        parts.append(
            _Part(
                scores,
                rest,
                ulysses_bytes=max(leaving, arriving) * 2 * (width + kv_width) * size,
                ring_bytes=max(passed_round, visitors) * payload,
                sent=(leaving * (width + 2 * kv_width) + arriving * width) * size + passed_round * payload,
                others=sum(tokens) - own,
            )
        )
    return parts


def _ring_pieces(layout: Layout) -> int:
    return layout.chunks if layout.ulysses == 1 else 1


def _extra_launches(layout: Layout) -> int:
    """Per block. Each message to or from a peer costs the host about as much as a launch."""
    peers = layout.ulysses - 1
    ulysses = layout.chunks * (6 * peers + 3) if peers else 0
    ring = layout.chunks * (layout.ring - 1) * (_MERGE_LAUNCHES + 2 + _RELAY_LAUNCHES * layout.relay)
    return ulysses + ring + 2 * (layout.ring * layout.ulysses - 1)
