"""Choosing a layout for a call: which workers take part, how they exchange, and each one's share.

Every rank has the same figures, so all reach the same choice without a word between them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from .estimate import Workload, estimate
from .layout import LAYOUT_NAMES, Layout
from .topology import Topology

_CHUNKS = (1, 2, 4, 8)
# More workers, or a more intricate layout, must promise this much over a simpler one: the estimate is rough.
_MARGIN = 0.98
_MARGIN_OVER_SINGLE = 0.95
_ALIKE = 1.1  # workers whose speeds differ by less get equal shares
_SHARE_STEPS = (1.12, 1 / 1.12)
# A named layout must give the same bits on every run, so its details are chosen for this machine and not the real one.
_USUAL_CARDS = Topology(1e14, 1e10, 1e-4, (), host_bandwidth=1e9, host_latency=3e-4, launch_seconds=1.5e-5, queues=True)

Seconds = Callable[[Layout], float]


@dataclass(frozen=True)
class Choice:
    layout: Layout
    why: str  # empty where the gain says all
    seconds: float  # estimated
    gain: float  # estimated, over the best single worker


def choose_layout(
    wish: str,
    work: Workload,
    topology: Topology,
    fetch_seconds: Seconds = lambda layout: 0.0,
    rooms: Sequence[float] = (),
) -> Choice:
    """The layout for `wish`, which is one of LAYOUT_NAMES or exact degrees.

    `fetch_seconds` is the time that moving weights takes under a layout, or infinity if the layout does not fit.
    `rooms` are the bytes that each rank has to work in.
    """
    pool = range(len(topology.hosts))

    @cache
    def seconds(layout: Layout) -> float:
        """Weights move behind the work, but they share a card's one link with the exchanges."""
        call, fetching = estimate(layout, work, topology), fetch_seconds(layout)
        return max(call.seconds, fetching + call.link_seconds) if fetching else call.seconds

    singles = [_on(Layout(), {rank: 1}) for rank in pool]
    single = _quickest(singles, seconds)
    if wish != "auto" and (named := _named(wish, work, topology, seconds)):
        why = f"{wish}, as asked" if wish in LAYOUT_NAMES else "as asked"
        return Choice(named, why, seconds(named), seconds(single) / seconds(named))

    options = [] if work.needs_all and len(pool) > 1 else [single]
    for layout in _layouts(work, len(pool)):
        for each in _sharings(layout, topology, rooms) if layout.workers > 1 else ():
            # Ulysses waits for its data in every block, which a network's hiccups make costly; a ring can hide them.
            if not topology.crosses_hosts(each.ranks, each.ulysses):
                options.append(each if each.is_even or len(pool) > 4 else _balanced(each, seconds))
    best = _quickest(options, seconds)
    best = best if best.is_even else _balanced(best, seconds)

    fastest = _quickest(options, lambda layout: estimate(layout, work, topology).seconds)
    if len(pool) == 1:
        why = "there is one worker"
    elif math.isinf(seconds(fastest)):
        why = "a faster layout would not fit in memory"
    elif math.isinf(seconds(single)):
        why = "one worker could not hold this call"
    else:
        why = _why_left_out(best, topology, fastest.workers > best.workers)
    if wish != "auto":
        why = "; ".join(filter(None, [f'"{wish}" does not fit this call', why]))
    return Choice(best, why, seconds(best), seconds(single) / seconds(best))


def _why_left_out(layout: Layout, topology: Topology, is_for_weights: bool) -> str:
    idle = [rank for rank in range(len(topology.hosts)) if rank not in layout.ranks]
    if not idle:
        return ""
    if is_for_weights:
        return "more workers would spend longer on moving weights than they save"
    pace = max(map(topology.speed, idle)) / max(map(topology.speed, layout.ranks))
    if pace < 1 / _ALIKE:
        who = f"rank {idle[0]} runs" if len(idle) == 1 else f"ranks {', '.join(map(str, idle))} run"
        return f"{who} at {pace:.0%} of the fastest one's speed, too slow to help on this link"
    return "this call is too small to gain from more workers on this link"


def _named(wish: str, work: Workload, topology: Topology, seconds: Seconds) -> Layout | None:
    """None if no such layout suits the call. No measured speed has a say here."""
    workers = len(topology.hosts)
    if wish not in LAYOUT_NAMES:
        layout = Layout.parse(wish)
        needed = max(layout.ranks) + 1
        if needed > workers or (work.needs_all and layout.workers < workers):
            raise ValueError(f'The layout "{wish}" is for {needed} workers, but there are {workers}.')
        return layout if _suits(layout, work) else None
    family = [layout for layout in _layouts(work, workers) if _in_family(layout, wish)]
    family = [layout for layout in family if layout.workers == family[-1].workers]
    usual = replace(_USUAL_CARDS, hosts=topology.hosts)

    def usual_seconds(layout: Layout) -> float:
        return math.inf if math.isinf(seconds(layout)) else estimate(layout, work, usual).seconds

    return _quickest(family, usual_seconds) if family else None


def _quickest(options: Sequence[Layout], seconds: Seconds) -> Layout:
    """The simplest layout that no later one clearly beats. If none fits, the one with the most workers."""
    best, best_seconds = options[0], seconds(options[0])
    for layout in options[1:]:
        candidate = seconds(layout)
        is_leaner = math.isinf(best_seconds) and layout.workers > best.workers
        margin = _MARGIN_OVER_SINGLE if best.workers == 1 else _MARGIN
        if is_leaner or candidate < best_seconds * margin:
            best, best_seconds = layout, candidate
    return best


def _sharings(layout: Layout, topology: Topology, rooms: Sequence[float]) -> Iterator[Layout]:
    """`layout` on the fastest workers, those beside the caller first: evenly, by their speed, and by their memory."""
    hosts, fastest = topology.hosts, max(map(topology.speed, range(len(topology.hosts))))

    def order(rank: int) -> tuple[int, int]:
        return hosts.index(hosts[rank]), int(math.log(fastest / topology.speed(rank), _ALIKE))

    ranks = sorted(range(len(hosts)), key=order)[: layout.workers]
    yield _on(layout, dict.fromkeys(ranks, 1))
    speeds, memories = {rank: topology.speed(rank) for rank in ranks}, {rank: rooms[rank] for rank in ranks if rooms}
    for parts in (speeds, memories) if layout.ring * layout.ulysses > 1 else ():
        if parts and max(parts.values()) > _ALIKE * min(parts.values()) > 0:
            yield _on(layout, parts)


def _balanced(layout: Layout, seconds: Seconds) -> Layout:
    """Shift shares while that helps. What every rank repeats, the link and fetched weights all move the best cut."""
    for _ in range(8):
        parts = {rank: float(layout.shares[rank] if layout.shares else 1) for rank in layout.ranks}
        moves = [_on(layout, parts | {rank: parts[rank] * step}) for rank in parts for step in _SHARE_STEPS]
        if not seconds(best := min(moves, key=seconds)) < seconds(layout) * 0.998:
            break
        layout = best
    return layout


def _on(layout: Layout, parts: dict[int, float]) -> Layout:
    """`layout` on these ranks, with their parts in percent."""
    total = sum(parts.values())
    shares = [max(1, round(100 * parts[rank] / total)) if rank in parts else 0 for rank in range(max(parts) + 1)]
    return replace(layout, shares=() if len(set(shares)) == 1 else tuple(shares))


def _layouts(work: Workload, workers: int) -> Iterator[Layout]:
    """Every even layout that suits the call, the simplest first."""
    for used in [workers] if work.needs_all else range(1, workers + 1):
        for batch in reversed(_divisors(used)):
            for ring in _divisors(used // batch):
                ulysses = used // batch // ring
                for relay in (False, True) if ring > 1 and ulysses == 1 else (False,):
                    most = math.ceil(work.heads / ulysses) if ulysses > 1 else _CHUNKS[-1] if ring > 1 else 1
                    layouts = (Layout(batch, ring, ulysses, chunks, relay) for chunks in _CHUNKS if chunks <= most)
                    yield from (layout for layout in layouts if _suits(layout, work))


def _suits(layout: Layout, work: Workload) -> bool:
    has_tokens = work.needs_all or layout.ring * layout.ulysses <= max(work.tokens, 1)
    has_samples = layout.batch <= (work.batch if work.can_split_batch else 1)
    return has_tokens and has_samples and (work.can_relay or not layout.relay)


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
