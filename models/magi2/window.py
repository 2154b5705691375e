"""The refiner's block window, broken into dense attention problems that need no mask.

Video tokens are ordered by block: time, then row, then column. A *line* is the blocks that share a time and a row.
For one line of queries, gather the keys of the neighbouring lines column by column. The window of a query block is
then one contiguous run of the gathered keys, and consecutive blocks see runs a fixed step apart, so a strided view
hands a whole *strip* of them to a kernel as a batch. Lines of one shape are folded into the heads. At 1080p that is
at most five calls for each of 18 shapes, and each key is copied 25 times where a copy per block would take 125.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...parallel.attention.partial import Partial, merge, nothing_seen
from ...parallel.attention.patterns import Attend
from .config import Window
from .latents import Grid
from .tokens import piece_length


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


def gather_limit(device: torch.device) -> int:
    """Elements of K, and as many of V, to gather at once: more means fewer kernel calls."""
    return 1 << 21 if device.type == "cpu" else 1 << 29


class BlockWindow:
    """For a sequence of the cells of `grid` in `block_order`, then tokens that see and are seen by all."""

    def __init__(self, grid: Grid, window: Window) -> None:
        self._grid, self._window = grid, window
        self._plans: dict[tuple[range, range], list[Lines]] = {}

    def __call__(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor, queries: range, keys: range) -> Partial:
        cells = math.prod(self._grid)
        video_queries, video_keys = (range(run.start, min(run.stop, cells)) for run in (queries, keys))
        rows, columns = len(video_queries), len(video_keys)
        out, lse = nothing_seen(q)
        assert lse is not None
        for lines in self._plan(video_queries, video_keys, q.device) if rows and columns else ():
            at_once = max(1, gather_limit(q.device) // (len(lines.key_index) * k[0, 0].numel()))
            for first in range(0, lines.key_index.shape[1], at_once):
                for sample in range(len(q)):
                    tensors = q[sample], k[sample], v[sample], out[sample], lse[sample]
                    _attend_lines(attend, lines, slice(first, first + at_once), *tensors)
        if columns < len(keys):
            # In pieces, as the merge is in float32.
            for start in range(0, rows, piece_length(q.device)):
                piece = slice(None), slice(start, min(start + piece_length(q.device), rows))
                others = _attend_grouped(attend, q[piece], k[:, columns:], v[:, columns:])
                out[piece], lse[piece] = merge(Partial(out[piece], lse[piece]), others)  # type: ignore[assignment]
        if rows < len(queries):
            out[:, rows:], lse[:, rows:] = _attend_grouped(attend, q[:, rows:], k, v)  # type: ignore[assignment]
        return Partial(out, lse)

    def _plan(self, queries: range, keys: range, device: torch.device) -> list[Lines]:
        if (queries, keys) not in self._plans:
            self._plans[queries, keys] = [
                replace(lines, query_index=lines.query_index.to(device), key_index=lines.key_index.to(device))
                for lines in plan_lines(self._grid, self._window, queries, keys)
            ]
        return self._plans[queries, keys]


def _attend_lines(
    attend: Attend, lines: Lines, chosen: slice, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> None:
    """Fill the rows of `out` and `lse` that belong to the `chosen` lines. Tensors are [tokens, heads, ...]."""
    key_index = lines.key_index[:, chosen]
    k, v = _gather(k, key_index), _gather(v, key_index)
    for strip in lines.strips:
        index = lines.query_index[strip.query_start :][: strip.count * strip.queries, chosen]
        seen = slice(strip.key_start, strip.key_start + (strip.count - 1) * strip.step + strip.keys)
        # Overlapping views, [count, keys, lines x heads, dim].
        windows = [t[seen].unfold(0, strip.keys, max(strip.step, 1)).permute(0, 3, 1, 2) for t in (k, v)]
        result = _attend_grouped(attend, _gather(q, index).unflatten(0, (strip.count, strip.queries)), *windows)
        targets = index.flatten().long()
        for whole, part in zip((out, lse), result, strict=True):
            assert part is not None
            whole.index_copy_(0, targets, part.reshape(len(targets), *whole.shape[1:]))


def _gather(tensor: Tensor, index: Tensor) -> Tensor:
    """[all tokens, heads, dim] by an index [tokens, lines] to [tokens, lines x heads, dim]."""
    return tensor.index_select(0, index.flatten()).view(len(index), -1, tensor.shape[-1])


def _attend_grouped(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Partial:
    """The query heads that share a K/V head go in as further queries, so that no kernel has to repeat K and V."""
    length, kv_heads = q.shape[1], k.shape[2]
    group = q.shape[2] // kv_heads
    out, lse = attend(q.unflatten(2, (kv_heads, group)).transpose(2, 3).flatten(1, 2), k, v, lse=True)
    assert lse is not None
    return Partial(*(t.unflatten(1, (length, group)).transpose(2, 3).flatten(2, 3) for t in (out, lse)))
