"""Independent tiles: each is computed by one worker and sent to the caller, which takes them in plan order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from ...parallel import memory
from ...parallel.decode.halo import DoesNotFit
from ...parallel.decode.schedule import assign
from ...workers.worker.context import WorkerContext


def run_tiles(ctx: WorkerContext, costs: Sequence[float], compute: Callable[[int], torch.Tensor]) -> None:
    """On a worker: emit `compute(index)` for the tiles that `assign` gives this rank. Nothing is kept."""
    for index, owner in enumerate(assign(costs, ctx.group.size)):
        ctx.check_cancelled()
        if owner == ctx.group.rank:
            try:
                ctx.emit((index, compute(index)))
            except Exception as error:
                if not memory.is_out_of_memory(error):
                    raise
                report_no_room(ctx)
                return


def report_no_room(ctx: WorkerContext) -> None:
    """Make the caller raise DoesNotFit. An error on one rank alone would end the pool, and lose its weights."""
    ctx.emit((0, None))


def in_order(emitted: Iterable[tuple[int, tuple[int, torch.Tensor | None]]]) -> Iterator[torch.Tensor]:
    """In the caller: the tiles of a `ModelHandle.stream` in plan order, so that no sum depends on their arrival."""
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
