"""The size of one call of an LTX transformer, for the planner."""

from __future__ import annotations

from ..parallel.planner import Workload


def ltx_workload(
    batch: int,
    tokens: int,
    *,
    heads: int,
    head_dim: int,
    blocks: int,
    text_tokens: int,
    audio_width: int,
    audio_tokens: int,
    element_size: int,
) -> Workload:
    width = heads * head_dim
    # Self-attention's projections, the query's for text and the feed-forward; both cross-modal attentions.
    products = 28 * width**2 + 8 * width * audio_width
    scores = 4 * text_tokens * width + 8 * audio_tokens * audio_width
    # Norms and modulation are passes over memory, priced in operations per channel.
    token_flops = products + scores + 1500 * width
    replicated = 4 * text_tokens * (width**2 + audio_width**2) + 36 * audio_tokens * audio_width**2
    sizes = batch, tokens, heads, head_dim, blocks
    return Workload(*sizes, token_flops, element_size, replicated_flops=replicated, can_relay=True)
