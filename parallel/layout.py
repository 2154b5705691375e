"""How the workers divide one call: batch x ring x Ulysses, and each one's share."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .group import Group, split_by_speed, split_evenly

# Families, which mean something on any number of workers. `planner` picks the best member.
LAYOUT_NAMES = ("auto", "ulysses", "ring", "hybrid", "batch", "single")
# Heads are dealt whole, so a rank's part of them can exceed its part of the tokens by about this much.
_ONE_HEAD = 1 / 32


@dataclass(frozen=True)
class Layout:
    batch: int = 1  # groups that each take some samples, such as one guidance branch
    ring: int = 1
    ulysses: int = 1
    chunks: int = 1  # pieces of an exchange, so that one travels while another is computed
    relay: bool = False  # the ring passes the attention layer's input round, not K and V
    # By rank of the pool: its relative part of the tokens and heads, or 0 to leave it out. By default the first ranks
    # get equal parts.
    shares: tuple[int, ...] = ()
    rank: int | None = None  # whose memory is being asked about; None for the rank that holds most

    def __post_init__(self) -> None:
        if min(self.batch, self.ring, self.ulysses, self.chunks) < 1:
            raise ValueError(f"Every degree of a layout must be at least 1, not {self!r}.")
        if self.relay and (self.ulysses > 1 or self.ring == 1):
            raise ValueError("Only a plain ring can relay: set ring to 2 or more and leave ulysses out.")
        if self.shares and len(self.ranks) != self.workers:
            raise ValueError(f"A layout for {self.workers} workers needs as many shares above 0, not {self.shares}.")

    @classmethod
    def parse(cls, text: str) -> Layout:
        """Read the form that `str` writes, such as "batch=2 ring=2 chunks=4 relay" or "ulysses=2 shares=70:30"."""
        words, fields = text.lower().replace(",", " ").split(), dict[str, Any]()
        if len({word.partition("=")[0] for word in words}) < len(words):
            raise ValueError(f'The layout "{text}" gives one setting twice. Leave one out.')
        for word in words or [""]:
            if word == "relay":
                fields["relay"] = True
            elif degree := re.fullmatch(r"(batch|ring|ulysses|chunks)=(\d{1,3})", word):
                fields[degree[1]] = int(degree[2])
            elif shares := re.fullmatch(r"shares=(\d{1,4}(?::\d{1,4}){0,63})", word):
                fields["shares"] = tuple(map(int, shares[1].split(":")))
            else:
                raise ValueError(
                    f'The layout "{text}" is not known. Use {", ".join(LAYOUT_NAMES)} or, say, "ring=2 ulysses=4".'
                )
        return cls(**fields)

    @property
    def workers(self) -> int:
        return self.batch * self.ring * self.ulysses

    @cached_property
    def ranks(self) -> list[int]:
        """Those of the pool that take part. A rank's index here is its place."""
        return [rank for rank, share in enumerate(self.shares) if share] if self.shares else [*range(self.workers)]

    @property
    def is_even(self) -> bool:
        return len(set(self.shares) - {0}) <= 1

    def token_runs(self, total: int, group: int = 0) -> list[range]:
        """A sample's tokens, for each rank of one of the batch groups. None goes without, if there are enough."""
        return split_by_speed(total, self._shares_in(group), least=1)

    def head_runs(self, total: int, group: int = 0) -> list[range]:
        """The heads, for each place in a Ulysses group. All members of a ring hold the same heads."""
        shares = self._shares_in(group)
        return split_by_speed(total, [sum(shares[place :: self.ulysses]) for place in range(self.ulysses)])

    def for_rank(self, rank: int) -> Layout:
        return self if self.is_even else replace(self, rank=rank)

    def held_tokens(self, total: int) -> int:
        """For how many of a sample's tokens `rank` needs memory. In a ring, the largest share comes to visit."""
        span = self.ring * self.ulysses
        if self.is_even:
            return math.ceil(total / span)
        parts = [share / sum(shares) for shares in map(self._shares_in, range(self.batch)) for share in shares]
        part = max(parts) if self.rank is None or self.ring > 1 else parts[self.ranks.index(self.rank)]
        return min(total, math.ceil(total * (part + _ONE_HEAD)))

    def _shares_in(self, group: int) -> list[int]:
        span = self.ring * self.ulysses
        return ([share for share in self.shares if share] or [1] * self.workers)[group * span :][:span]

    def __str__(self) -> str:
        degrees = {name: getattr(self, name) for name in ("batch", "ring", "ulysses", "chunks")}
        words = [f"{name}={value}" for name, value in degrees.items() if value > 1] + ["relay"] * self.relay
        return " ".join(words + [f"shares={':'.join(map(str, self.shares))}"] * (not self.is_even)) or "single"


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
        if group.rank not in layout.ranks:
            return None
        group, span, width = group.subgroup(layout.ranks), layout.ring * layout.ulysses, layout.ulysses
        place = group.rank % span
        sequence = group.subgroup(range(group.rank - place, group.rank - place + span))
        return cls(
            layout,
            batch=group.subgroup(range(place, layout.workers, span)),
            sequence=sequence,
            ring=sequence.subgroup(range(place % width, span, width)),
            ulysses=sequence.subgroup(range(place - place % width, place - place % width + width)),
        )

    @property
    def is_first(self) -> bool:
        return self.batch.rank == self.sequence.rank == 0

    def samples(self, batch_size: int) -> range:
        """The samples that this rank works on."""
        return split_evenly(batch_size, self.batch.size)[self.batch.rank]

    def token_runs(self, total: int) -> list[range]:
        """By rank of `sequence`."""
        return self.layout.token_runs(total, self.batch.rank)

    def head_runs(self, total: int) -> list[range]:
        """By rank of `ulysses`."""
        return self.layout.head_runs(total, self.batch.rank)
