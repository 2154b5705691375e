"""Choosing how many workers take a decode, and whether they deal its tiles out or share each one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..topology import Topology
from .layers import Layers
from .shares import Shares

# More workers, or a wait for the others at every layer, must promise this much: the estimate is rough.
_MARGIN = 0.9
# What cutting out and putting back one halo costs the host, beside the link's latency.
_EXCHANGE_SECONDS = 3e-4
# The part of a device's measured speed that a decoder may fall to.
_LEAST_EFFICIENCY = 0.2
_ALIKE = 1.1  # workers whose speeds differ by less get equal shares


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
    def dealt(
        cls, layers: Layers, extents: Sequence[Extent], num_workers: int, speeds: Sequence[float] = ()
    ) -> Schedule:
        whole = {extent.size: Shares(layers.levels, extent.size, (1, 1)) for extent in extents}
        owners = assign([extent.cells for extent in extents], num_workers, speeds)
        return cls(extents, [whole[extent.size] for extent in extents], owners)

    @classmethod
    def shared(
        cls, layers: Layers, extents: Sequence[Extent], num_workers: int, speeds: Sequence[float] = ()
    ) -> Schedule:
        sizes = {extent.size for extent in extents}
        best = {size: Shares.best(layers.levels, size, num_workers, speeds) for size in sizes}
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
        speed, latency = topology.link(range(self.workers), self.workers)
        per_frame: dict[tuple[tuple[int, int], int], float] = {}
        busy, cells_from_afar = [0.0] * self.workers, 0.0
        for extent, each, owner in zip(self.extents, self.shares, self.owners, strict=True):
            if (extent.size, owner) not in per_frame:
                per_frame[extent.size, owner] = max(
                    flops / topology.speed(owner + index) + values * footprint.element_size / speed
                    for index, (flops, values) in enumerate(_work_by_share(layers, each))
                )
            busy[owner] += extent.frames * per_frame[extent.size, owner]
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
    speeds, sharers = unequal_speeds(topology), layers.most_sharers(everyone)
    options = [Schedule.dealt(layers, extents, count, speeds) for count in counts]
    for each in dict.fromkeys([speeds, ()]):  # equal boxes are slower on unequal workers, but the largest is smaller
        options += [Schedule.shared(layers, extents, count, each) for count in counts if 1 < count <= sharers]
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
    topology = replace(topology, flops=topology.flops * _LEAST_EFFICIENCY, speeds=())
    sent = sum(extent.cells for extent in shared.extents) * footprint.output_bytes * (1 - 1 / shared.workers)
    alone = Schedule.dealt(layers, shared.extents, 1).seconds(layers, footprint, topology)
    bandwidth, _ = topology.link(range(shared.workers), shared.workers)
    return shared.seconds(layers, footprint, topology) + sent / bandwidth < alone


def unequal_speeds(topology: Topology) -> tuple[float, ...]:
    """By rank, against the fastest. Empty if the workers are alike."""
    speeds = [topology.speed(rank) for rank in range(len(topology.hosts))]
    return tuple(speed / max(speeds) for speed in speeds) if max(speeds) > _ALIKE * min(speeds) else ()


def _work_by_share(layers: Layers, shares: Shares) -> Iterator[tuple[float, float]]:
    """Per output frame: the operations of each share, and the values in its halos."""
    for rank in range(shares.count):
        flops = values = 0.0
        for index, level in enumerate(layers.levels):
            held, owned = shares.held(rank, index).area, shares.owned(rank, index).area
            flops += held * level.flops
            values += (held - owned) * level.values
        yield flops, values


def assign(costs: Sequence[float], num_workers: int, speeds: Sequence[float] = ()) -> list[int]:
    """The rank that takes each tile, so that the last rank finishes soon after the rest.

    Equal tiles are dealt in turn. So all ranks move through the plan at one pace, and few tiles arrive early.
    """
    owners, ends, speeds = [0] * len(costs), [0.0] * num_workers, speeds or [1.0] * num_workers
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        owner = owners[index] = min(range(num_workers), key=lambda rank: ends[rank] + costs[index] / speeds[rank])
        ends[owner] += costs[index] / speeds[owner]
    while _relieve_last(costs, speeds, owners, ends):
        pass
    return owners


def _relieve_last(costs: Sequence[float], speeds: Sequence[float], owners: list[int], ends: list[float]) -> bool:
    """Swap one tile of the rank that ends last for a cheaper one, if both ranks then end before it does now."""
    last = ends.index(max(ends))
    # A plan has few distinct costs, so one tile of each cost per rank stands for all.
    kinds = {(owner, costs[index]): index for index, owner in enumerate(owners)}
    swaps = [
        (max(ends[last] - (heavy - light) / speeds[last], ends[rank] + (heavy - light) / speeds[rank]), mine, theirs)
        for (owner, heavy), mine in kinds.items()
        if owner == last
        for (rank, light), theirs in kinds.items()
        if rank != last and light < heavy
    ]
    if not swaps or min(swaps)[0] >= ends[last] * (1 - 1e-9):
        return False
    _, mine, theirs = min(swaps)
    other, moved = owners[theirs], costs[mine] - costs[theirs]
    ends[last] -= moved / speeds[last]
    ends[other] += moved / speeds[other]
    owners[mine], owners[theirs] = other, last
    return True
