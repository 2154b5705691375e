"""What follows the rows of the packed sequence, cut to one rank's, and the layer where they join again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ....parallel.group import take
from ...family import Arguments, streams
from ...step import Forward, Step

# Rows from a start to a stop, and their place in the table of modulations: one for all of them, or one for each.
Segment = tuple[int, int, int | Tensor]


def own_rope(step: Step, table: Tensor) -> Tensor:
    return take(table, 1, step.attention.own) if table.shape[1] == step.num_tokens else table


def own_segments(step: Step, segments: Sequence[Segment]) -> Sequence[Segment]:
    if not segments or segments[-1][1] != step.num_tokens:
        return segments
    shards = (_own_segment(step.attention.own, segment) for segment in segments)
    return [(start, stop, places) for start, stop, places in shards if start < stop]


def is_stock_call(step: Step, call: Arguments) -> bool:
    """Whether it has a position and a modulation for every row, and the block's own attention."""
    rope, segments = call.get("rope_freqs"), call.get("mod_segments", [(0, step.num_tokens, 0)])
    has_all = rope is not None and bool(segments) and rope.shape[1] == segments[-1][1] == step.num_tokens
    return has_all and call.get("attention") is None


def attention(step: Step, forward: Forward, x: Tensor | list[Tensor], *args: object, **kwargs: Any) -> Tensor:
    """A patch that saves memory hands the tokens over in a list."""
    return step.self_attention(forward, streams(x)[0], *args, **kwargs)


def final_layer(
    step: Step,
    forward: Callable[..., tuple[Tensor, Tensor]],
    x: Tensor,
    t_emb: Tensor,
    video: Segment,
    audio: Segment,
    *more: object,
) -> tuple[Tensor, Tensor]:
    """Video and audio are gathered as one tensor, in which each row keeps its place in the sequence."""
    step.count(len(x))
    own_video, own_audio = (_own_segment(step.attention.own, segment) for segment in (video, audio))
    video_rows, audio_rows = forward(step.own(x), t_emb, own_video, own_audio, *more)
    video_width, audio_width = video_rows.shape[1], audio_rows.shape[1]
    shard = video_rows.new_zeros(len(step.attention.own), max(video_width, audio_width))
    shard[own_video[0] : own_video[1], :video_width] = video_rows
    shard[own_audio[0] : own_audio[1], :audio_width] = audio_rows
    rows = step.gather(shard)
    return rows[video[0] : video[1], :video_width], rows[audio[0] : audio[1], :audio_width].contiguous()


def _own_segment(own: range, segment: Segment) -> Segment:
    """Counted from this rank's first row. It may be empty."""
    start, stop, places = segment
    first, last = (min(max(row, own.start), own.stop) for row in (start, stop))
    if isinstance(places, Tensor):
        places = places[max(first - start, 0) :][: last - first]
    return first - own.start, last - own.start, places
