"""KJNodes' nodes for MiniMax H3, whose patches run on each rank's own rows."""

from __future__ import annotations

from ...shared.known_patches import Known

KNOWN_PATCHES: dict[str, Known] = {
    "minimax_nodes.MiniMaxFFNChunkPatch.wrapped_forward": Known({}),
    "minimax_nodes.minimax_block_lowmem_forward": Known({}),
    "minimax_nodes.minimax_attn_lowmem_forward": Known({"kernel": ""}),
    "ltxv_nodes.minimax_sageattn_forward": Known({"kernel": "_sageattn_int8_fp8_nhd"}),
}
LISTED_NODES = {
    "MiniMaxChunkFeedForward",
    "MiniMaxH3MemoryEfficientSageAttentionPatch",
    "MiniMaxH3TokenCounter",
    "MiniMaxLowVRAMAttention",
}
