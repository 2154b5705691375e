"""The refiner's block window, broken into dense attention problems that need no mask.

Video tokens are ordered by block: time, then row, then column. A *line* is the blocks that share a time and a row.
For one line of queries, gather the keys of the neighbouring lines column by column. The window of a query block is
then one contiguous run of the gathered keys, and consecutive blocks see runs a fixed step apart, so a strided view
hands a whole *strip* of them to a kernel as a batch. Lines of one shape are folded into the heads. At 1080p that is
at most five calls for each of 18 shapes, and each key is copied 25 times where a copy per block would take 125.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .config import Window
from .latents import Grid


@dataclass(frozen=True)
class Strip:
    """`count` problems: the i-th has `queries` from `query_start + i * queries`, `keys` from `key_start + i * step`."""

    query_start: int
    queries: int
    key_start: int
    keys: int
    count: int = 1
    step: int = 0


@dataclass(frozen=True)
class Lines:
    """Lines of one shape. The indices are [tokens, lines], counted from the start of the planned ranges."""

    query_index: Tensor
    key_index: Tensor
    strips: tuple[Strip, ...]


def block_order(grid: Grid, window: Window) -> Tensor:
    """The cells of `grid` (numbered by frame, row and column) in the order in which the refiner holds them."""
    frames, rows, columns = (torch.arange(length) // side for length, side in zip(grid, _sides(window), strict=True))
    blocks = (frames[:, None, None] * grid[1] + rows[:, None]) * grid[2] + columns
    return blocks.flatten().argsort(stable=True)


def plan_lines(grid: Grid, window: Window, queries: range, keys: range) -> list[Lines]:
    """The problems between two runs of the block order. Queries that see none of these keys appear in none."""
    query_starts, query_counts = _clip_blocks(grid, window, queries)
    key_starts, key_counts = _clip_blocks(grid, window, keys)
    shapes = defaultdict(list)
    for time, row in query_counts.sum(2).nonzero().tolist():
        near = _around(time, window.frame_radius), _around(row, window.row_radius)
        starts, counts = (blocks[near].movedim(2, 0) for blocks in (key_starts, key_counts))
        shape = tuple(query_counts[time, row].tolist()), tuple(counts.sum((1, 2)).tolist())
        shapes[shape].append((_join_runs(query_starts[time, row], query_counts[time, row]), _join_runs(starts, counts)))
    plan = []
    for shape, lines in shapes.items():
        if strips := _strips(*shape, window.column_radius):
            query_index, key_index = (torch.stack(part, 1) for part in zip(*lines, strict=True))
            plan.append(Lines(query_index, key_index, strips))
    return plan


def count_pairs(grid: Grid, window: Window) -> int:
    """Query and key pairs among the video tokens."""
    pairs = 1
    radii = window.frame_radius, window.row_radius, window.column_radius
    for sizes, radius in zip(_block_sizes(grid, window), radii, strict=True):
        pairs *= sum(int(size * sizes[_around(index, radius)].sum()) for index, size in enumerate(sizes))
    return pairs


def _sides(window: Window) -> Grid:
    return window.block_frames, window.block_side, window.block_side


def _block_sizes(grid: Grid, window: Window) -> list[Tensor]:
    return [torch.bincount(torch.arange(length) // side) for length, side in zip(grid, _sides(window), strict=True)]


def _around(index: int, radius: int) -> slice:
    return slice(max(index - radius, 0), index + radius + 1)


def _clip_blocks(grid: Grid, window: Window, run: range) -> tuple[Tensor, Tensor]:
    """Where each block starts within `run`, and how many of its tokens are in it: two [time, row, column] arrays."""
    sizes = torch.einsum("t,r,c->trc", *_block_sizes(grid, window))
    ends = sizes.flatten().cumsum(0).reshape(sizes.shape)
    starts, stops = (edges.clamp(run.start, run.stop) - run.start for edges in (ends - sizes, ends))
    return starts, stops - starts


def _join_runs(starts: Tensor, counts: Tensor) -> Tensor:
    starts, counts = starts.ravel(), counts.ravel()
    return ((starts - (counts.cumsum(0) - counts)).repeat_interleave(counts) + torch.arange(int(counts.sum()))).int()


def _strips(query_counts: tuple[int, ...], key_counts: tuple[int, ...], radius: int) -> tuple[Strip, ...]:
    strips: list[Strip] = []
    for column, queries in enumerate(query_counts):
        near = _around(column, radius)
        new = Strip(sum(query_counts[:column]), queries, sum(key_counts[: near.start]), sum(key_counts[near]))
        if not (new.queries and new.keys):
            continue
        if strips and (joined := _extend(strips[-1], new)):
            strips[-1] = joined
        else:
            strips.append(new)
    return tuple(strips)


def _extend(strip: Strip, block: Strip) -> Strip | None:
    if block.keys != strip.keys or block.query_start != strip.query_start + strip.count * strip.queries:
        return None
    step = block.key_start - (strip.key_start + (strip.count - 1) * strip.step)
    if step == 0:
        return replace(strip, queries=strip.queries + block.queries) if strip.count == 1 else None
    if block.queries == strip.queries and (strip.count == 1 or step == strip.step):
        return replace(strip, count=strip.count + 1, step=step)
    return None
