"""Other packs' patches and nodes for Wan whose code we have read."""

from __future__ import annotations

from ...shared.known_patches import Known

KNOWN_PATCHES = {
    "ltxv_nodes.wan_sageattn_forward": Known({"kernel": "_sageattn_int8_fp8_nhd"}),
    "ltxv_nodes.wan_t2v_cross_sageattn_forward": Known({}),
    "ltxv_nodes.wan_i2v_cross_sageattn_forward": Known({}),
    "model_optimization_nodes.WanCrossAttentionPatch.wrapped_attention": Known({"whole_batch": True}),
    "model_optimization_nodes.WanffnChunkPatch.wrapped_forward": Known({}),
}
LISTED_NODES = {"WanVideoNAG", "WanChunkFeedForward", "WanVideoMemoryEfficientSageAttentionPatch", "WanCacheOptimizer"}
