"""Choosing a layout for a call from its shapes and the measured machine.

Every rank has the same `Topology`, so all reach the same choice without a word between them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .layout import LAYOUT_NAMES, Layout
from .packet import record

_CHUNKS = (1, 2, 4, 8)
# More workers, or a more intricate layout, must promise this much over a simpler one: the estimate is rough.
_MARGIN = 0.97
_MARGIN_OVER_SINGLE = 0.85


@record
class Topology:
    flops: float  # of the slowest worker, per second
    bandwidth: float  # bytes per second that a worker sends inside a host, while its peers send too
    latency: float  # seconds per collective
    hosts: tuple[str, ...]  # by rank
    host_bandwidth: float = math.inf  # between hosts
    host_latency: float = 0.0
    # By rank: bytes per second from host memory to its device. Infinite where the device reads host memory itself.
    upload_rates: tuple[float, ...] = ()

    def upload_rate(self, rank: int) -> float:
        return self.upload_rates[rank] if self.upload_rates else math.inf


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
    can_relay: bool = False  # the model offers `start_relay` a projection
    lse_slowdown: float = 1.0  # of the kernel that a ring needs, against the one that is used otherwise
    needs_all: bool = False  # no worker may idle, because each holds weights that the others need
    can_split_batch: bool = True
    calls_each_block_once: bool = True  # and not as often as some patch likes
    gathers: int = 0  # of all tokens, in the whole call

    def own_tokens(self, layout: Layout) -> int:
        """Of the busiest rank, over all of its samples."""
        return math.ceil(self.batch / layout.batch) * math.ceil(self.tokens / (layout.ring * layout.ulysses))


@dataclass(frozen=True)
class Estimate:
    seconds: float
    bytes_sent: float  # per worker
    link_seconds: float  # that those take, hidden or not


def choose_layout(
    wish: str, work: Workload, topology: Topology, fetch_seconds: Callable[[Layout], float] = lambda layout: 0.0
) -> tuple[Layout, str]:
    """The layout for `wish`, which is one of LAYOUT_NAMES or exact degrees, and a phrase that says why.

    `fetch_seconds` is the time that moving weights takes under a layout, or infinity if the layout does not fit.
    """
    workers = len(topology.hosts)
    if wish not in LAYOUT_NAMES:
        layout = Layout.parse(wish)
        if layout.workers > workers or (work.needs_all and layout.workers < workers):
            raise ValueError(f'The layout "{wish}" is for {layout.workers} workers, but there are {workers}.')
        if _fits(layout, work):
            return layout, "as asked"
    options = [layout for layout in _layouts(work, workers) if _fits(layout, work)]
    family = [layout for layout in options if _in_family(layout, wish)]
    if family and wish != "auto":
        most = max(layout.workers for layout in family)
        options = [layout for layout in family if layout.workers == most]
    else:  # Ulysses waits for its data in every block, which a network's hiccups make costly; a ring can hide them
        options = [layout for layout in options if not _crosses_hosts(topology, layout.workers, layout.ulysses)]

    def seconds(layout: Layout) -> float:
        """Weights move behind the work, but they share a card's one link with the exchanges."""
        call, fetching = estimate(layout, work, topology), fetch_seconds(layout)
        return max(call.seconds, fetching + call.link_seconds) if fetching else call.seconds

    best = _quickest(options, seconds)
    if family and wish != "auto":
        return best, f"{wish}, as asked"
    if workers == 1:
        why = "there is one worker"
    elif math.isinf(seconds(_quickest(options, lambda layout: estimate(layout, work, topology).seconds))):
        why = "a faster layout would not fit in memory"
    elif best.workers == 1 and any(fetch_seconds(layout) > fetch_seconds(best) for layout in options):
        why = "more workers would spend longer on moving weights than they save"
    elif best.workers == 1:
        why = "this call is too small to gain from more workers on this link"
    elif math.isinf(seconds(Layout())):
        why = "one worker could not hold this call"
    else:
        why = f"estimated {seconds(Layout()) / seconds(best):.1f}x one worker"
    return best, why if wish == "auto" else f'"{wish}" does not fit this call; {why}'


def _quickest(options: list[Layout], seconds: Callable[[Layout], float]) -> Layout:
    """The simplest layout that no later one clearly beats. If none fits, the one with the most workers."""
    best, best_seconds = options[0], seconds(options[0])
    for layout in options[1:]:
        candidate = seconds(layout)
        is_leaner = math.isinf(best_seconds) and layout.workers > best.workers
        if is_leaner or candidate < best_seconds * (_MARGIN_OVER_SINGLE if best.workers == 1 else _MARGIN):
            best, best_seconds = layout, candidate
    return best


def estimate(layout: Layout, work: Workload, topology: Topology) -> Estimate:
    """The time of one call on its busiest worker."""
    samples = math.ceil(work.batch / layout.batch)
    span = layout.ring * layout.ulysses
    own = work.own_tokens(layout)
    width, kv_width = work.heads * work.head_dim, (work.kv_heads or work.heads) * work.head_dim
    head_share = math.ceil(work.heads / layout.ulysses) / work.heads
    scores = 4 * own * layout.ulysses * (work.keys or work.tokens) * width * head_share / topology.flops
    scores *= work.lse_slowdown if layout.ring > 1 else 1
    rest = (own * work.token_flops + samples * work.replicated_flops) / topology.flops
    visitors = own * layout.ulysses * (layout.ring - 1)
    if layout.relay:
        scores += visitors * (4 * width * kv_width + 400 * kv_width) / topology.flops

    ulysses_bytes = own * (layout.ulysses - 1) * head_share * 2 * (width + kv_width) * work.element_size
    ring_bytes = visitors * (width if layout.relay else 2 * kv_width * head_share) * work.element_size
    ulysses_speed, _ = _link(topology, layout.workers, layout.ulysses)
    ring_speed, latency = _link(topology, layout.workers, span)
    ulysses_seconds, ring_seconds = ulysses_bytes / ulysses_speed, ring_bytes / ring_speed

    # Ulysses cannot hide its first chunk's way in or its last one's way out. A ring hides behind all but the work
    # on its last visitor.
    exposed = ulysses_seconds / layout.chunks
    ring_pieces = layout.chunks if layout.ulysses == 1 else 1
    tail = scores / (layout.ring * ring_pieces) if layout.ring > 1 else 0.0
    attention = exposed + max(scores, ulysses_seconds - exposed + ring_seconds + tail)
    collectives = (2 * (layout.ulysses > 1) + layout.ring - 1) * layout.chunks + (span > 1)
    # Packing messages and merging partial results are passes over memory, priced here in operations per element.
    passes = 150 * (layout.ulysses > 1) + 100 * (layout.ring - 1) * ring_pieces
    overhead = collectives * latency + own * width * passes / topology.flops
    gathered_bytes = work.gathers * own * (span - 1) * width * work.element_size
    gather_seconds = gathered_bytes / ring_speed + 2 * work.gathers * latency * (span > 1)
    return Estimate(
        seconds=work.blocks * (attention + rest + overhead) + gather_seconds,
        bytes_sent=work.blocks * (ulysses_bytes + ring_bytes) + gathered_bytes,
        link_seconds=work.blocks * (ulysses_seconds + ring_seconds) + gather_seconds,
    )


def _link(topology: Topology, workers: int, span: int) -> tuple[float, float]:
    """Bandwidth and latency inside groups of `span` consecutive ranks."""
    crosses = _crosses_hosts(topology, workers, span)
    return (topology.host_bandwidth, topology.host_latency) if crosses else (topology.bandwidth, topology.latency)


def _crosses_hosts(topology: Topology, workers: int, span: int) -> bool:
    return any(len(set(topology.hosts[first : first + span])) > 1 for first in range(0, workers, span))


def _layouts(work: Workload, workers: int) -> Iterator[Layout]:
    """Every layout, the simplest first."""
    for used in [workers] if work.needs_all else range(1, workers + 1):
        for batch in reversed(_divisors(used)):
            for ring in _divisors(used // batch):
                ulysses = used // batch // ring
                for relay in (False, True) if ring > 1 and ulysses == 1 else (False,):
                    most = math.ceil(work.heads / ulysses) if ulysses > 1 else _CHUNKS[-1] if ring > 1 else 1
                    yield from (Layout(batch, ring, ulysses, n, relay) for n in _CHUNKS if n <= most)


def _fits(layout: Layout, work: Workload) -> bool:
    has_tokens = work.needs_all or layout.ring * layout.ulysses <= max(work.tokens, 1)
    return (
        layout.batch <= (work.batch if work.can_split_batch else 1)
        and has_tokens
        and (work.can_relay or not layout.relay)
    )


def _in_family(layout: Layout, wish: str) -> bool:
    return {
        "single": layout.workers == 1,
        "ulysses": layout.batch == layout.ring == 1,
        "ring": layout.batch == layout.ulysses == 1,
        "hybrid": layout.batch == 1 and layout.ring > 1 and layout.ulysses > 1,
        "batch": layout.batch > 1,
    }.get(wish, False)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
