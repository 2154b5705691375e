"""What one call of a transformer costs: its operations for the planner, and the device memory that it works in."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ..parallel.estimate import Workload
from ..parallel.layout import Layout

_MARGIN = 1.05
_TEXT_TENSORS = 5  # the text, its modulated copy, and its keys and values
# Of an LTX block, as counted on a tape: the vectors that norms and modulation move per token, and the launches.
_PASSES, _PASSES_WITH_AUDIO = 44, 60
_LAUNCHES, _LAUNCHES_WITH_AUDIO = 30, 140


@dataclass(frozen=True)
class Activations:
    """How many vectors as wide as the model are alive for each token. The tests count these on the meta device."""

    # For each of a rank's own tokens, at the peak of a block under each exchange.
    unsplit: float
    ulysses: float  # beside the all-to-all's messages
    ring: float
    relay: float
    # For each token of the whole batch, on every rank.
    whole: float = 0.0
    relay_whole: float = 0.0  # further ones under a relay: the visitors' rotary tables
    before_blocks: float = 0.0  # an earlier peak, while timesteps are embedded
    # Further ones where each token has a timestep of its own.
    own_per_timestep: float = 0.0
    whole_per_timestep: float = 0.0

    def peak_bytes(self, work: Workload, layout: Layout, text_tokens: int, per_token_timesteps: bool) -> int:
        samples = math.ceil(work.batch / layout.batch)
        own_tokens = work.own_tokens(layout)
        own, whole = self._own_vectors(layout), self.whole if layout.workers > 1 else 0.0
        if per_token_timesteps:
            own, whole = own + self.own_per_timestep, whole + self.whole_per_timestep
        in_blocks = own * own_tokens + work.tokens * (whole * work.batch + self.relay_whole * samples * layout.relay)
        vectors = max(in_blocks, self.before_blocks * work.batch * work.tokens)
        vectors += _TEXT_TENSORS * work.batch * text_tokens
        return int(_MARGIN * vectors * work.heads * work.head_dim * work.element_size)

    def _own_vectors(self, layout: Layout) -> float:
        if layout.workers == 1:
            return self.unsplit
        if layout.ring > 1:
            return self.relay if layout.relay else self.ring
        # Q, K and V on their way out and in, and the result on its way back.
        messages = (5 + 3 * (layout.ulysses - 1) / layout.ulysses) / layout.chunks
        split = self.ulysses + messages if layout.ulysses > 1 else 0.0
        return max(self.unsplit - self.whole, split)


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
    passes, launches = (_PASSES_WITH_AUDIO, _LAUNCHES_WITH_AUDIO) if audio_width else (_PASSES, _LAUNCHES)
    replicated = 4 * text_tokens * (width**2 + audio_width**2) + 36 * audio_tokens * audio_width**2
    sizes = batch, tokens, heads, head_dim, blocks
    costs: dict[str, Any] = {"replicated_flops": replicated, "token_passes": passes, "launches": launches}
    return Workload(*sizes, products + scores, element_size, can_relay=True, **costs)
