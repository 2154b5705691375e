"""Machines that people own, as figures. Speeds are the makers'; links and the host's costs are assumed."""

from __future__ import annotations

from dataclasses import dataclass

from ..parallel.topology import Topology

GIB = 1 << 30
SUSTAINED = 0.75  # of a card's stated arithmetic and memory speeds
LAUNCH_SECONDS = 15e-6  # of the host's time, with the Python around the launch
COLLECTIVE_SECONDS = 100e-6  # likewise, to start one exchange
GRAPH_NODE_SECONDS = 0.2e-6  # for each kernel of a graph, beyond one launch for the graph
LOOKUP_SECONDS = 100e-6  # to find a block's graphs from its arguments
# A CUDA context and a desktop take this much of a card before any tensor does.
_SYSTEM_BYTES = {"Linux": GIB // 2, "Windows": GIB}


@dataclass(frozen=True)
class Card:
    gibibytes: int
    teraflops: float  # dense, in 16 bits with 32-bit accumulation
    memory_rate: float  # GB/s


@dataclass(frozen=True)
class Machine:
    cards: tuple[Card, ...]
    link: float  # GB/s between the cards
    system: str
    uploads: tuple[float, ...] = (12, 3)  # GB/s from the host; a second slot is often x4

    def capacity(self, rank: int) -> int:
        return self.cards[rank].gibibytes * GIB - _SYSTEM_BYTES[self.system]

    def upload_rate(self, rank: int) -> float:
        """Two cards talk through the host, so neither slot can be slower than their link. NVLink does not."""
        return 1e9 * max(self.uploads[rank], 1.2 * self.link if len(self.cards) == 2 else 0)

    @property
    def topology(self) -> Topology:
        """What a pool would measure on it."""
        speeds = tuple(SUSTAINED * card.teraflops * 1e12 for card in self.cards)
        return Topology(
            min(speeds),
            self.link * 1e9,
            COLLECTIVE_SECONDS,
            ("main",) * len(self.cards),
            upload_rates=tuple(map(self.upload_rate, range(len(self.cards)))),
            speeds=speeds,
            memory_rates=tuple(SUSTAINED * card.memory_rate * 1e9 for card in self.cards),
            launch_seconds=LAUNCH_SECONDS,
            queues=True,
        )


_3060, _3090, _4090 = Card(12, 25, 360), Card(24, 71, 936), Card(24, 165, 1008)
_5090, _H100 = Card(32, 210, 1792), Card(80, 989, 3350)
MACHINES = {
    "2 x 3060": Machine((_3060, _3060), 2, "Windows"),
    "4090 + 3060": Machine((_4090, _3060), 2, "Windows"),
    "4090 + 3090, Windows": Machine((_4090, _3090), 5, "Windows"),
    "4090 + 3090, Linux": Machine((_4090, _3090), 5, "Linux"),
    "2 x 3090": Machine((_3090, _3090), 5, "Linux"),
    "2 x 4090, Windows": Machine((_4090, _4090), 2, "Windows"),
    "2 x 4090, Linux": Machine((_4090, _4090), 10, "Linux"),
    "5090 + 3090": Machine((_5090, _3090), 5, "Windows"),
    "2 x 5090": Machine((_5090, _5090), 20, "Linux"),
    "8 x H100": Machine((_H100,) * 8, 250, "Linux", (25,) * 8),
}
