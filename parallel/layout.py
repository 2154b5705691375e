"""How the workers divide one call: batch x ring x Ulysses."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .group import Group, split_evenly

# Families, which mean something on any number of workers. `planner` picks the best member.
LAYOUT_NAMES = ("auto", "ulysses", "ring", "hybrid", "batch", "single")


@dataclass(frozen=True)
class Layout:
    batch: int = 1  # groups that each take some samples, such as one guidance branch
    ring: int = 1
    ulysses: int = 1
    chunks: int = 1  # pieces of an exchange, so that one travels while another is computed
    relay: bool = False  # the ring passes the attention layer's input round, not K and V

    def __post_init__(self) -> None:
        if min(self.batch, self.ring, self.ulysses, self.chunks) < 1:
            raise ValueError(f"Every degree of a layout must be at least 1, not {self!r}.")
        if self.relay and (self.ulysses > 1 or self.ring == 1):
            raise ValueError("Only a plain ring can relay: set ring to 2 or more and leave ulysses out.")

    @classmethod
    def parse(cls, text: str) -> Layout:
        """Read the form that `str` writes, such as "batch=2 ring=2 chunks=4 relay"."""
        words = text.lower().replace(",", " ").split()
        degrees = [re.fullmatch(r"(batch|ring|ulysses|chunks)=(\d{1,3})", word) for word in words if word != "relay"]
        if not words or not all(degrees):
            raise ValueError(
                f'The layout "{text}" is not known. Use {", ".join(LAYOUT_NAMES)} or, say, "ring=2 ulysses=4".'
            )
        return cls(**{match[1]: int(match[2]) for match in degrees if match}, relay="relay" in words)

    @property
    def workers(self) -> int:
        return self.batch * self.ring * self.ulysses

    def __str__(self) -> str:
        words = [f"{name}={value}" for name, value in vars(self).items() if name != "relay" and value > 1]
        return " ".join(words + ["relay"] * self.relay) or "single"


@dataclass(frozen=True)
class Mesh:
    """One rank's groups under a layout. Ulysses neighbours are adjacent ranks, so they tend to share a host."""

    layout: Layout
    batch: Group  # the ranks that hold the same tokens of other samples
    sequence: Group  # the ranks that share this rank's samples: ring x Ulysses
    ring: Group
    ulysses: Group

    @classmethod
    def of(cls, group: Group, layout: Layout) -> Mesh | None:
        """None on a rank that the layout leaves idle."""
        if group.rank >= layout.workers:
            return None
        span, width = layout.ring * layout.ulysses, layout.ulysses
        place = group.rank % span
        sequence = group.subgroup(range(group.rank - place, group.rank - place + span))
        return cls(
            layout,
            batch=group.subgroup(range(place, layout.workers, span)),
            sequence=sequence,
            ring=sequence.subgroup(range(place % width, span, width)),
            ulysses=sequence.subgroup(range(place - place % width, place - place % width + width)),
        )

    def samples(self, batch_size: int) -> range:
        """The samples that this rank works on."""
        return split_evenly(batch_size, self.batch.size)[self.batch.rank]
