"""How a volume's height and width are divided among workers, and what each must hold beyond its own part."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from ..group import split_by_speed
from .layers import Level


@dataclass(frozen=True)
class Box:
    """Rows and columns of a volume, for all of its frames."""

    rows: range
    cols: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.cols)

    @property
    def area(self) -> int:
        return len(self.rows) * len(self.cols)

    def __and__(self, other: Box) -> Box:
        rows = range(max(self.rows.start, other.rows.start), min(self.rows.stop, other.rows.stop))
        return Box(rows, range(max(self.cols.start, other.cols.start), min(self.cols.stop, other.cols.stop)))

    def scaled(self, down: float, across: float) -> Box:
        rows = range(round(self.rows.start * down), round(self.rows.stop * down))
        return Box(rows, range(round(self.cols.start * across), round(self.cols.stop * across)))

    def cut(self, tensor: torch.Tensor, within: Box | None = None, dims: tuple[int, int] = (-2, -1)) -> torch.Tensor:
        """A view of this box in `tensor`, which covers `within` (by default, the whole volume)."""
        top, left = (within.rows.start, within.cols.start) if within else (0, 0)
        tensor = tensor.narrow(dims[0], self.rows.start - top, len(self.rows))
        return tensor.narrow(dims[1], self.cols.start - left, len(self.cols))


@dataclass(frozen=True)
class Shares:
    """A grid of boxes over a `size` volume; rank r owns the r-th, and ranks beyond `count` own nothing."""

    levels: Sequence[Level]
    size: tuple[int, int]
    grid: tuple[int, int]
    speeds: tuple[float, ...] = ()  # by rank, for boxes in their proportion; by default the boxes are equal

    @classmethod
    def best(
        cls, levels: Sequence[Level], size: tuple[int, int], num_workers: int, speeds: Sequence[float] = ()
    ) -> Shares:
        """The grid whose last worker finishes soonest. A small volume may leave workers out."""
        grids = [
            (down, across)
            for down in range(1, min(size[0], num_workers) + 1)
            for across in range(1, min(size[1], num_workers // down) + 1)
        ]
        options = (cls(levels, size, grid, tuple(speeds[: math.prod(grid)])) for grid in grids)
        return min(options, key=lambda shares: (shares.finish, shares.count))

    @property
    def count(self) -> int:
        return self.grid[0] * self.grid[1]

    @cached_property
    def load(self) -> float:
        """The largest part of the volume that one worker holds at the finest level, where most of the work is."""
        return max(map(self.part, range(self.count)))

    @property
    def finish(self) -> float:
        """When the last worker is done, where one of speed 1 takes 1 for the whole volume."""
        return max(self.part(rank) / speed for rank, speed in enumerate(self.speeds)) if self.speeds else self.load

    def part(self, rank: int) -> float:
        finest = 0 if self.levels[0].scale > self.levels[-1].scale else -1
        return self.held(rank, finest).area / self.whole(finest).area

    def whole(self, level: int) -> Box:
        return Box(range(self.size[0]), range(self.size[1])).scaled(*self.levels[level].scale)

    def owned(self, rank: int, level: int) -> Box:
        row, col = divmod(rank, self.grid[1])
        (down, across), cut_at = self.levels[level].scale, min(self.levels[level].scale, self.levels[-1].scale)
        rows, cols = self._cuts[cut_at]
        return Box(rows[row], cols[col]).scaled(down // cut_at[0], across // cut_at[1])

    @cached_property
    def _cuts(self) -> dict[tuple[int, int], tuple[list[range], list[range]]]:
        """By scale. A decoder's finer levels divide more evenly; an encoder's must keep whole latent cells together."""
        speeds, across = self.speeds or (1.0,) * self.count, self.grid[1]
        by_row = [sum(speeds[first : first + across]) for first in range(0, self.count, across)]
        by_col = [sum(speeds[col::across]) for col in range(across)]
        rows, cols = self._lengths(0, by_row), self._lengths(1, by_col)
        return {
            scale: (split_by_speed(self.size[0] * scale[0], rows, 1), split_by_speed(self.size[1] * scale[1], cols, 1))
            for scale in (level.scale for level in self.levels)
        }

    def _lengths(self, axis: int, speeds: list[float]) -> list[float]:
        """In latent cells. Each share also computes a halo, which takes a slow worker longer."""
        work = {level: level.flops * math.prod(level.scale) for level in self.levels}
        in_halo = sum(part * (level.window[axis] // 2) / level.scale[axis] for level, part in work.items())
        halo = in_halo / (sum(work.values()) or 1)
        per_speed = (self.size[axis] + halo * len(speeds)) / sum(speeds)
        return [max(speed * per_speed - halo, 0.1) for speed in speeds]

    def held(self, rank: int, level: int) -> Box:
        """The owned box and its halo: every position that a window of this level reaches from inside it."""
        owned, (height, width), window = self.owned(rank, level), self.whole(level).shape, self.levels[level].window
        block = self.levels[level].block
        return Box(_reach(owned.rows, window[0], height, block[0]), _reach(owned.cols, window[1], width, block[1]))

    def held_part(self, rank: int, tensor: torch.Tensor) -> torch.Tensor:
        """What `rank` holds of a tensor [..., H, W] that spans the volume at the scale of a level, or finer."""
        down, across = tensor.shape[-2] // self.size[0], tensor.shape[-1] // self.size[1]
        scales = [(level.scale, index) for index, level in enumerate(self.levels)]
        scale, index = max(each for each in scales if each[0][0] <= down and each[0][1] <= across)
        return self.held(rank, index).scaled(down // scale[0], across // scale[1]).cut(tensor)

    def owned_part(self, rank: int, tensor: torch.Tensor) -> torch.Tensor:
        """What `rank` owns of a whole output [..., H, W]."""
        height, width = self.whole(-1).shape
        return self.owned(rank, -1).scaled(tensor.shape[-2] // height, tensor.shape[-1] // width).cut(tensor)

    def without_border(self, rank: int, output: torch.Tensor) -> torch.Tensor:
        """The owned part of what `rank` decoded, [..., H, W]: its last level, perhaps unfolded into pixels."""
        held = self.held(rank, -1)
        patch = output.shape[-2] // len(held.rows), output.shape[-1] // len(held.cols)
        return self.owned(rank, -1).scaled(*patch).cut(output, held.scaled(*patch))


def _reach(span: range, window: int, length: int, block: int) -> range:
    # Neighbourhood attention moves its window inward at an edge instead of cutting it short, so a span near the edge
    # reaches further than half a window. For a convolution this is merely more than it needs.
    last_start = max(0, length - window)
    first, last = (min(max(index - window // 2, 0), last_start) for index in (span.start, span.stop - 1))
    return range(first // block * block, min(length, math.ceil((last + window) / block) * block))
