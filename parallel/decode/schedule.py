"""Choosing how many workers take a decode, and whether they deal its tiles out or share each one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..planner import Topology
from .layers import Layers
from .shares import Shares

# More workers, or a wait for the others at every layer, must promise this much: the estimate is rough.
_MARGIN = 0.9
# What cutting out and putting back one halo costs the host, beside the link's latency.
_EXCHANGE_SECONDS = 3e-4
# The part of a device's measured speed that a decoder may fall to.
_LEAST_EFFICIENCY = 0.2


@dataclass(frozen=True)
class Extent:
    """`size` is an input's (height, width). `frames` counts its output's frames, over the whole batch."""

    size: tuple[int, int]
    frames: int

    @property
    def cells(self) -> int:
        return self.frames * math.prod(self.size)


@dataclass(frozen=True)
class Footprint:
    """Per cell of an `Extent`: the memory that a decode works in, and the values that it returns."""

    working_bytes: float
    output_values: int
    element_size: int

    @property
    def output_bytes(self) -> int:
        return self.output_values * self.element_size


@dataclass(frozen=True)
class Schedule:
    """Tile i is cut into `shares[i]`, which the ranks from `owners[i]` on take, one each."""

    extents: Sequence[Extent]
    shares: Sequence[Shares]
    owners: Sequence[int]

    @classmethod
    def dealt(cls, layers: Layers, extents: Sequence[Extent], num_workers: int) -> Schedule:
        whole = [Shares(layers.levels, extent.size, (1, 1)) for extent in extents]
        return cls(extents, whole, assign([extent.cells for extent in extents], num_workers))

    @classmethod
    def shared(cls, layers: Layers, extents: Sequence[Extent], num_workers: int) -> Schedule:
        best = {size: Shares.best(layers.levels, size, num_workers) for size in {extent.size for extent in extents}}
        return cls(extents, [best[extent.size] for extent in extents], [0] * len(extents))

    @property
    def is_shared(self) -> bool:
        return any(each.count > 1 for each in self.shares)

    @property
    def workers(self) -> int:
        return max(owner + each.count for owner, each in zip(self.owners, self.shares, strict=True))

    @property
    def most_cells(self) -> float:
        """That one worker holds at a time."""
        return max(extent.cells * each.load for extent, each in zip(self.extents, self.shares, strict=True))

    def seconds(self, layers: Layers, footprint: Footprint, topology: Topology) -> float:
        """Only windows are counted, at the device's full speed. So a doubtful case goes to fewer workers."""
        afar = [host != topology.hosts[0] for host in topology.hosts[: self.workers]]
        speed, latency = _link(topology, self.workers)
        per_frame: dict[tuple[int, int], float] = {}
        busy, cells_from_afar = [0.0] * self.workers, 0.0
        for extent, each, owner in zip(self.extents, self.shares, self.owners, strict=True):
            if extent.size not in per_frame:
                flops, values = _busiest(layers, each)
                per_frame[extent.size] = flops / topology.flops + values * footprint.element_size / speed
            busy[owner] += extent.frames * per_frame[extent.size]
            if each.count > 1:  # a roll call and an exchange at each window
                busy[owner] += len(layers.mixers) * (2 * latency + _EXCHANGE_SECONDS)
            cells_from_afar += extent.cells * sum(afar[owner : owner + each.count]) / each.count
        return max(busy) + cells_from_afar * footprint.output_bytes / topology.host_bandwidth


def all_workers(layers: Layers, extents: Sequence[Extent], num_workers: int) -> Schedule:
    """The schedule that leaves the busiest of `num_workers` least to compute, whatever the link."""
    dealt = Schedule.dealt(layers, extents, num_workers)
    shared = Schedule.shared(layers, extents, layers.most_sharers(num_workers))
    busiest = max(
        sum(extent.cells for extent, owner in zip(extents, dealt.owners, strict=True) if owner == rank)
        for rank in range(dealt.workers)
    )
    load = sum(extent.cells * each.load for extent, each in zip(extents, shared.shares, strict=True))
    return shared if load < busiest * _MARGIN else dealt


def fastest(layers: Layers, extents: Sequence[Extent], footprint: Footprint, topology: Topology, room: int) -> Schedule:
    """The quickest schedule on `topology`, of those that need no more than `room` bytes of a worker."""
    everyone, local = len(topology.hosts), topology.hosts.count(topology.hosts[0])
    counts = sorted({1, local, everyone, *(2**power for power in range(everyone.bit_length()))})
    options = [Schedule.dealt(layers, extents, count) for count in counts]
    sharers = layers.most_sharers(everyone)
    options += [Schedule.shared(layers, extents, count) for count in counts if 1 < count <= sharers]
    # Slow is better than out of memory. If nothing promises to fit, the smallest has the best chance.
    most_cells = max(room / footprint.working_bytes, min(option.most_cells for option in options))
    best, *others = (option for option in options if option.most_cells <= most_cells)
    best_seconds = best.seconds(layers, footprint, topology)
    for option in others:
        seconds = option.seconds(layers, footprint, topology)
        if seconds < best_seconds * _MARGIN:
            best, best_seconds = option, seconds
    return best


def worth_gathering(layers: Layers, shared: Schedule, footprint: Footprint, topology: Topology) -> bool:
    """Where every worker needs the whole output: whether sharing and gathering beats each computing it all."""
    # Here the doubt goes the other way: all workers are in use anyway, and repeating work makes it serial.
    topology = replace(topology, flops=topology.flops * _LEAST_EFFICIENCY)
    sent = sum(extent.cells for extent in shared.extents) * footprint.output_bytes * (1 - 1 / shared.workers)
    alone = Schedule.dealt(layers, shared.extents, 1).seconds(layers, footprint, topology)
    return shared.seconds(layers, footprint, topology) + sent / _link(topology, shared.workers)[0] < alone


def _link(topology: Topology, workers: int) -> tuple[float, float]:
    """Bandwidth and latency among the first so many ranks."""
    crosses = len(set(topology.hosts[:workers])) > 1
    return (topology.host_bandwidth, topology.host_latency) if crosses else (topology.bandwidth, topology.latency)


def _busiest(layers: Layers, shares: Shares) -> tuple[float, float]:
    """Per output frame: the operations of the busiest share, and the values in its halos."""
    flops = values = 0.0
    for index, level in enumerate(layers.levels):
        held, owned = max((shares.held(r, index).area, shares.owned(r, index).area) for r in range(shares.count))
        flops += held * level.flops
        values += (held - owned) * level.values
    return flops, values


def assign(costs: Sequence[float], num_workers: int) -> list[int]:
    """The rank that takes each tile, so that the busiest rank has little more to do than the rest.

    Equal tiles are dealt in turn. So all ranks move through the plan at one pace, and few tiles arrive early.
    """
    owners, loads = [0] * len(costs), [0.0] * num_workers
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    while _relieve_busiest(costs, owners, loads):
        pass
    return owners


def _relieve_busiest(costs: Sequence[float], owners: list[int], loads: list[float]) -> bool:
    """Swap one tile of the busiest rank for a cheaper one, if that leaves both ranks under its present load."""
    busiest = loads.index(max(loads))
    # A plan has few distinct costs, so one tile of each cost per rank stands for all.
    kinds = {(owner, costs[index]): index for index, owner in enumerate(owners)}
    swaps = [
        (max(loads[busiest] - heavy + light, loads[rank] + heavy - light), mine, theirs)
        for (owner, heavy), mine in kinds.items()
        if owner == busiest
        for (rank, light), theirs in kinds.items()
        if rank != busiest and light < heavy
    ]
    if not swaps or min(swaps)[0] >= loads[busiest] * (1 - 1e-9):
        return False
    _, mine, theirs = min(swaps)
    loads[busiest] -= costs[mine] - costs[theirs]
    loads[owners[theirs]] += costs[mine] - costs[theirs]
    owners[mine], owners[theirs] = owners[theirs], busiest
    return True
