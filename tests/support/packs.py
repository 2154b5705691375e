"""A server with real node packs, and their nodes as steps. A step changes a graph, and may return its new model."""

import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from support.comfy_server import ComfyServer
from support.graphs import LtxGraph
from support.ltx_files import file_name

FOLDER = Path(os.environ.get("COMFYUI_PACKS") or Path.home() / "comfy/packs")
PACKS = ["ComfyUI-KJNodes", "ComfyUI-GGUF", "WhatDreamsCost-ComfyUI", "10S-Comfy-nodes", "ComfyUI-BFSNodes"]
PACKS += ["rgthree-comfy", "RES4LYF", "ComfyUI-CacheDiT", "ComfyUI-LTXVideo"]
_ABSENT = ", ".join(name for name in PACKS if not (FOLDER / name).is_dir())
MISSING = _ABSENT and f"{_ABSENT} not found: set COMFYUI_PACKS to the folder that holds them"
# Some of Lightricks' text encoder nodes do not import in the tested ComfyUI, so only these files of that pack load.
LIGHTRICKS_INIT = """
from . import guiders, low_vram_loaders, stg, tiled_vae_decode
from .nodes_registry import NODE_CLASS_MAPPINGS
NODE_CLASS_MAPPINGS["LowVRAMCheckpointLoader"] = low_vram_loaders.LowVRAMCheckpointLoader
"""
KJ_OPTIONS = {
    "weight_dtype": "default",
    "compute_dtype": "default",
    "patch_cublaslinear": False,
    "sage_attention": "disabled",
    "enable_fp16_accumulation": False,
}


@contextmanager
def server_with_packs(base, flags=(), environment=None):
    lightricks = base / PACKS[-1]
    lightricks.mkdir()
    for entry in (FOLDER / PACKS[-1]).iterdir():
        if entry.name not in ("__init__.py", "__pycache__"):
            (lightricks / entry.name).symlink_to(entry)
    (lightricks / "__init__.py").write_text(LIGHTRICKS_INIT)
    packs = [*(FOLDER / name for name in PACKS[:-1]), lightricks]
    with ComfyServer(base, ["--use-pytorch-cross-attention", *flags], environment, packs=packs) as server:
        server.call("stock.with_packs:write_gguf", name="tiny.gguf", family="2.5", num_layers=6)
        server.call("stock.with_packs:write_benchmark_vae")
        server.call("stock.with_packs:pass_gguf_config")
        server.call("stock.with_packs:replace_sage_kernels")
        yield server


def graph_with(family, launcher, before=(), after=(), connect=False, size=(96, 64, 17)):
    """With steps ahead of the launcher and behind it. `size` is that of `graph.empty()`."""

    def apply(graph, steps):
        graph.empty = partial(LtxGraph.empty, graph, *size)
        for step in steps:
            graph.model = step(graph) or graph.model
        return graph.model

    graph = LtxGraph(family, launcher, lambda graph: apply(graph, before), connect)
    apply(graph, after)
    return graph


def kj_loaders(graph):
    graph.vae = graph.VAELoaderKJ(vae_name=file_name("2.5-video-vae"), device="main_device", weight_dtype="fp32")
    return graph.DiffusionModelLoaderKJ(model_name=file_name("2.5"), **KJ_OPTIONS)


def kj_vae(graph):
    graph.vae = graph.VAELoaderKJ(vae_name="vae-2.3.safetensors", device="main_device", weight_dtype="fp32")


def kj_checkpoint(graph):
    loader = graph.CheckpointLoaderKJ(ckpt_name=file_name("2.3"), **KJ_OPTIONS)
    graph.vae = loader[2]
    return loader


def low_vram_checkpoint(graph):
    loader = graph.LowVRAMCheckpointLoader(ckpt_name=file_name("2.3"))
    graph.vae = loader[2]
    return loader


def gguf(graph):
    return graph.UnetLoaderGGUF(unet_name="tiny.gguf")


def gguf_advanced(graph):
    dtypes = {"dequant_dtype": "float32", "patch_dtype": "float16", "patch_on_device": False}
    return graph.UnetLoaderGGUFAdvanced(unet_name="tiny.gguf", **dtypes)


def power_lora(graph):
    lora = {"on": True, "lora": file_name("lora"), "strength": 0.7}
    return getattr(graph, "Power Lora Loader (rgthree)")(model=graph.model, lora_1=lora)


def nag(graph):
    negative = graph.TestText(family=graph.family, seed=5)
    settings = {"nag_scale": 5.0, "nag_alpha": 0.25, "nag_tau": 2.5}
    return graph.LTX2_NAG(model=graph.model, nag_cond_video=negative, nag_cond_audio=negative, **settings)


def chunked(graph):
    return graph.LTXVChunkFeedForward(model=graph.model, chunks=2, dim_threshold=0)


def tuned(graph):
    scales = {"video_scale": 0.5, "audio_scale": 1.0, "audio_to_video_scale": 1.0, "video_to_audio_scale": 0.7}
    return graph.LTX2AttentionTunerPatch(model=graph.model, blocks="1", triton_kernels=True, **scales)


def sage(graph):
    return graph.PathchSageAttentionKJ(model=graph.model, sage_attention="auto")


def sage_forward(graph):
    return graph.LTX2MemoryEfficientSageAttentionPatch(model=graph.model, triton_kernels=True)


def torch_settings(graph):
    return graph.ModelPatchTorchSettings(model=graph.model, enable_fp16_accumulation=True)


def director(graph):
    latent, frames = graph.empty(), graph.frames
    seconds = frames / 24
    span = {
        "start_second": 0.0,
        "end_second": seconds,
        "duration_seconds": seconds,
        "start_frame": 0,
        "end_frame": frames,
    }
    return graph.LTXDirector(
        model=graph.model,
        clip=graph.make("stock.with_packs:word_clip"),
        optional_latent=latent,
        global_prompt="a",
        local_prompts="is | it",
        **{
            "timeline_data": "",
            "segment_lengths": "",
            "guide_strength": "",
            "epsilon": 0.001,
            "duration_frames": frames,
        },
        **span,
    )


def skip_layers(graph):
    """ComfyUI's own node."""
    span = {"start_percent": 0.0, "end_percent": 1.0, "rescaling_scale": 0.0}
    return graph.SkipLayerGuidanceDiT(model=graph.model, double_layers="1", single_layers="1", scale=1.0, **span)


def stg(graph):
    def guider(cfg, **inputs):
        return graph.STGGuider(**inputs, cfg=cfg, stg=1.0, rescale=0.7)

    graph.CFGGuider = guider
    return graph.LTXVApplySTG(model=graph.model, block_indices="1")


def stg_advanced(graph):
    def guider(cfg, **inputs):
        lists = {"sigmas": "1.0, 0.5", "cfg_values": "3, 2", "stg_scale_values": "1, 2", "stg_rescale_values": "1, 1"}
        lists["stg_layers_indices"] = "[0], [1]"
        return graph.STGGuiderAdvanced(**inputs, **lists, skip_steps_sigma_threshold=2.0, cfg_star_rescale=True)

    graph.CFGGuider = guider


def multimodal(graph):
    def guider(cfg, **inputs):
        common = {"stg": 1.0, "perturb_attn": True, "rescale": 0.7, "skip_step": 0, "cross_attn": True, "cfg": cfg}
        video = graph.GuiderParameters(modality="VIDEO", modality_scale=2.0, **common)
        both = graph.GuiderParameters(modality="AUDIO", modality_scale=3.0, parameters=video, **common)
        return graph.MultimodalGuider(**inputs, parameters=both, skip_blocks="1")

    graph.CFGGuider = guider


def preview(graph):
    return graph.LTX2SamplingPreviewOverride(model=graph.model, preview_rate=8, vae=graph.vae)


def triton_vae(graph, int8=False):
    options = {"fuse_norm_silu": True, "channels_last": True, "int8_conv": int8, "autotune": False}
    graph.vae = graph.PatchTritonVAE(vae=graph.vae, **options)


def lightricks_tiles(graph):
    tiles = {"spatial_tiles": 2, "spatial_overlap": 1, "temporal_tile_length": 16, "temporal_overlap": 1}
    options = {"last_frame_fix": False, "working_device": "auto", "working_dtype": "auto"}
    graph.decode = lambda video: graph.LTXVSpatioTemporalTiledVAEDecode(
        vae=graph.vae, latents=video, **tiles, **options
    )


def cache_dit(graph, summary=False):
    if not isinstance(graph, LtxGraph):
        return graph.WanCacheOptimizer(
            model=graph.model, enable=True, warmup_steps=1, skip_interval=2, print_summary=summary
        )
    return graph.CacheDiT_LTX2_Optimizer(
        model=graph.model, enable=True, warmup_steps=3, skip_interval=2, noise_scale=0.0, print_summary=summary
    )


def overlap_identity(graph):
    settings = {"source_id": 2.0, "phase_scale": 1.0, "ref_resize_mode": "match_target", "debug_log": False}
    conditioning = {"positive": graph.positive, "negative": graph.negative}
    node = graph.LTXIdentityOverlapConditioning(
        model=graph.model,
        vae=graph.vae,
        latent=graph.empty(),
        reference_image=graph.image(),
        **conditioning,
        **settings,
    )
    graph.positive, graph.negative = node[1], node[2]
    return node


def reference_identity(graph):
    return graph.LTXReferenceEnable(model=graph.model)
