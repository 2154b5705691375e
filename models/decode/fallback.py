"""A seamless decode, and its retry in tiles where a volume's shares do not fit in memory."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

from ...parallel.decode.halo import DoesNotFit
from ...workers.caller.model_handle import ModelHandle
from .driver import Decode, decode, most_workers

logger = logging.getLogger("splitreel")
T = TypeVar("T")

# In latent cells, along each axis.
OVERLAP = 2


@dataclass(frozen=True)
class Tiling:
    """Tiles that start every `stride` latent cells along (frames, height, width), `count` of them along each."""

    stride: tuple[int, ...]
    count: tuple[int, ...]

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(stride + OVERLAP for stride in self.stride)

    @property
    def cells(self) -> int:
        """The volume of the largest tile."""
        return math.prod(stride + OVERLAP * (count > 1) for stride, count in zip(self.stride, self.count, strict=True))


def plan_tiles(shape: tuple[int, ...], num_workers: int, max_cells: int, split_time: bool = True) -> Tiling | None:
    """The tiling that `num_workers` finish soonest with no tile over `max_cells`, or None if there is none."""
    axes = [_cuts(length) for length in shape]
    if not split_time:
        axes[0] = axes[0][:1]
    tilings = [Tiling(*zip(*cuts, strict=True)) for cuts in product(*axes)]
    return min(
        (tiling for tiling in tilings if tiling.cells <= max_cells),
        key=lambda tiling: (math.ceil(math.prod(tiling.count) / num_workers) * tiling.cells, tiling.count),
        default=None,
    )


def decode_whole(
    handle: ModelHandle, describe: Callable[[Tiling | None], Decode[T]], shape: tuple[int, ...], split_time: bool = True
) -> T:
    """Decode a latent of `shape` (frames, height, width) without seams, or in ever smaller tiles if memory is short."""
    num_workers = most_workers(handle)
    tiling, failed_cells = None, math.prod(shape) // num_workers
    while True:
        try:
            return decode(handle, describe(tiling))
        except DoesNotFit:
            pass  # Leave the handler before trying again: its traceback keeps the failed attempt's tensors alive.
        smallest = Tiling(*zip(*(_cuts(n)[-1 if split_time or i else 0] for i, n in enumerate(shape)), strict=True))
        if tiling is not None and tiling.cells <= smallest.cells:
            raise DoesNotFit(
                f"The workers ran out of memory decoding a latent of {_by(shape)} cells, even in the smallest tiles. "
                "Free memory on their devices, or leave the fullest device out."
            )
        tiling = plan_tiles(shape, num_workers, failed_cells // 2, split_time) or smallest
        failed_cells = tiling.cells
        logger.warning(
            "Ran out of memory in the decode; retrying with %s tiles on %d workers. Tiles are blended, so the picture "
            "differs slightly from an untiled decode.",
            _by(tiling.count),
            num_workers,
        )


def _cuts(length: int) -> list[tuple[int, int]]:
    """(stride, count) for each way to cut an axis, from whole to finest."""
    cuts = [(length, 1)]
    for count in range(2, length):
        stride = math.ceil(length / count)
        # A last tile that lay inside the overlap would be kept by some tiling loops and dropped by others.
        if stride >= OVERLAP and length - (count - 1) * stride > OVERLAP:
            cuts.append((stride, count))
    return cuts


def _by(sizes: tuple[int, ...]) -> str:
    return " x ".join(map(str, sizes))
