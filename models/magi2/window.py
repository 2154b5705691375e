"""The refiner's block window as an attention pattern. No mask is built; `window_plan` says how."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...parallel.attention.partial import Partial, merge, nothing_seen
from ...parallel.attention.patterns import Attend
from .config import Window
from .latents import Grid
from .tokens import piece_length
from .window_plan import Lines, plan_lines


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
