"""Other packs' patches and nodes for LTX whose code we have read."""

from __future__ import annotations

from ...shared.known_patches import Known

KNOWN_PATCHES = {
    # KJNodes
    "ltxv_nodes.LTXVCrossAttentionPatch.wrapped_attention": Known({"whole_batch": True}),
    "ltxv_nodes.LTXVffnChunkPatch.wrapped_forward": Known({}),
    "ltxv_nodes.LTX2ForwardPatch.wrapped_forward": Known({"fused_flag": "use_triton_kernels"}, inlines="attn1"),
    "ltxv_nodes._apply_text_cross_attention_patched": Known({}),
    "ltxv_nodes.ltx2_sageattn_forward": Known({"kernel": "_sageattn_int8_fp8_nhd"}),
    # Lightricks: the STG guiders and MultimodalGuider
    "stg.STGBlockWrapper.__call__": Known(
        {}, is_active=lambda wrapper: bool(wrapper.flag.do_skip and wrapper.idx in wrapper.flag.skip_layers)
    ),
    # LTX Director
    "patches._make_ltx_mask_wrapper.wrapped": Known({"mask_option": "promptrelay_mask_fn"}, "underlying"),
}
LISTED_NODES = {
    *("LTX2_NAG", "LTXVChunkFeedForward", "LTX2AttentionTunerPatch", "LTX2MemoryEfficientSageAttentionPatch"),
    *("LTX2SamplingPreviewOverride", "LowVRAMCheckpointLoader", "LTXVApplySTG", "STGGuider", "STGGuiderAdvanced"),
    *("MultimodalGuider", "GuiderParameters", "LTXVSpatioTemporalTiledVAEDecode", "LTXDirector"),
    "CacheDiT_LTX2_Optimizer",
}
