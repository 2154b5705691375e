"""Independent tiles: each is computed by one worker and sent to the caller, which takes them in plan order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from .. import memory
from ..workers.resident import Job


class DoesNotFit(RuntimeError):
    """A worker ran out of memory in a decode. The pool and its weights are unharmed."""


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


def run_tiles(job: Job, costs: Sequence[float], compute: Callable[[int], torch.Tensor]) -> None:
    """On a worker: emit `compute(index)` for the tiles that `assign` gives this rank. Nothing is kept."""
    for index, owner in enumerate(assign(costs, job.group.size)):
        job.checkpoint()
        if owner == job.group.rank:
            try:
                job.emit((index, compute(index)))
            except Exception as error:
                if not memory.is_out_of_memory(error):
                    raise
                report_no_room(job)
                return


def report_no_room(job: Job) -> None:
    """Make the caller raise DoesNotFit. An error on one rank alone would end the pool, and lose its weights."""
    job.emit((0, None))


def in_order(emitted: Iterable[tuple[int, tuple[int, torch.Tensor | None]]]) -> Iterator[torch.Tensor]:
    """In the caller: the tiles of a `Remote.stream` in plan order, so that no sum depends on who finished first."""
    early: dict[int, torch.Tensor] = {}
    due = 0
    for rank, (index, tile) in emitted:
        if tile is None:
            raise DoesNotFit(f"Splitreel rank {rank} ran out of memory while decoding. Use smaller tiles.")
        early[index] = tile
        while due in early:
            yield early.pop(due)
            due += 1
    assert not early, f"tile {due} never came"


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
