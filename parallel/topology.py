"""The measured speeds of a pool's devices and links. Every rank has the same figures."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from .packet import record

_FLOPS_PER_BYTE = 50  # of a device whose memory has not been measured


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
    speeds: tuple[float, ...] = ()  # by rank: operations per second
    memory_rates: tuple[float, ...] = ()  # by rank: bytes per second that its device reads and writes
    launch_seconds: float = 0.0  # of the host's time, for each operation
    queues: bool = False  # the host queues work and goes on, as for a GPU. A CPU launches and computes by turns
    overlaps: bool = True  # whether devices go on computing while messages travel
    capacities: tuple[int, ...] = ()  # by rank: the bytes that it has of its device while no other program is at work

    def upload_rate(self, rank: int) -> float:
        return self.upload_rates[rank] if self.upload_rates else math.inf

    def speed(self, rank: int) -> float:
        return self.speeds[rank] if self.speeds else self.flops

    def memory_rate(self, rank: int) -> float:
        return self.memory_rates[rank] if self.memory_rates else self.speed(rank) / _FLOPS_PER_BYTE

    def slowed(self, factors: Sequence[float]) -> Topology:
        """With each rank taking so many times as long for the same work."""
        speeds = tuple(self.speed(rank) / factor for rank, factor in enumerate(factors))
        rates = tuple(self.memory_rate(rank) / factor for rank, factor in enumerate(factors))
        launch_seconds = self.launch_seconds * min(factors)
        return replace(self, flops=min(speeds), speeds=speeds, memory_rates=rates, launch_seconds=launch_seconds)

    def crosses_hosts(self, ranks: Sequence[int], span: int) -> bool:
        """Whether any group of `span` consecutive members of `ranks` does."""
        hosts = [self.hosts[rank] for rank in ranks]
        return any(len(set(hosts[first : first + span])) > 1 for first in range(0, len(hosts), span))

    def link(self, ranks: Sequence[int], span: int) -> tuple[float, float]:
        """Bandwidth and latency inside such groups."""
        if self.crosses_hosts(ranks, span):
            return self.host_bandwidth, self.host_latency
        return self.bandwidth, self.latency
