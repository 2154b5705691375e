"""Real node packs beside the launcher. They change ComfyUI as they load, so they get a server of their own."""

import os
from pathlib import Path

import pytest

from support.comfy_server import ComfyServer
from support.graphs import LtxGraph, error
from support.ltx_files import file_name

pytestmark = [pytest.mark.comfyui, pytest.mark.packs]

FOLDER = Path(os.environ.get("COMFYUI_PACKS") or Path.home() / "comfy/packs")
PACKS = [FOLDER / name for name in ("ComfyUI-KJNodes", "10S-Comfy-nodes")]
SPLIT = {"devices": "cpu:2", "layout": "ulysses"}
KJ_OPTIONS = {
    "weight_dtype": "default",
    "compute_dtype": "default",
    "patch_cublaslinear": False,
    "sage_attention": "disabled",
    "enable_fp16_accumulation": False,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if missing := [pack.name for pack in PACKS if not pack.is_dir()]:
        pytest.skip(f"{', '.join(missing)} not found: set COMFYUI_PACKS to the folder that holds them")
    with ComfyServer(tmp_path_factory.mktemp("packs"), packs=PACKS) as server:
        yield server


def compare(server, family, before=None, after=None):
    """The launcher's notices, once the decoded frames have been found equal to stock's."""
    for name, launcher in [("stock", None), ("launched", SPLIT)]:
        graph = LtxGraph(family, launcher, before)
        graph.model = after(graph) if after else graph.model
        graph.keep(graph.VAEDecode(samples=graph.sample(graph.empty(frames=9))[0], vae=graph.vae), name)
        server.wait(prompt_id := server.queue(graph.prompt))
    assert error(server, "launched", "stock") <= 1e-4
    return server.notices(prompt_id)


def test_kjnodes_model_and_vae_loaders_are_split(server):
    def load(graph):
        graph.vae = graph.VAELoaderKJ(vae_name=file_name("2.5-video-vae"), device="main_device", weight_dtype="fp32")
        return graph.DiffusionModelLoaderKJ(model_name=file_name("2.5"), **KJ_OPTIONS)

    assert compare(server, "2.5", load, LtxGraph.lora) == []
    assert {"layout", "decode"} <= server.pool("cpu:2")["notes"].keys()


def test_kjnodes_checkpoint_loader_is_split(server):
    def load(graph):
        loader = graph.CheckpointLoaderKJ(ckpt_name=file_name("2.3"), **KJ_OPTIONS)
        graph.vae = loader[2]
        return loader

    calls = server.pool("cpu:2")["calls"]
    assert compare(server, "2.3", load) == [] and server.pool("cpu:2")["calls"] > calls + 2


def nag(graph):
    negative = graph.TestText(family="2.3", seed=5)
    settings = {"nag_scale": 5.0, "nag_alpha": 0.25, "nag_tau": 2.5}
    return graph.LTX2_NAG(model=graph.model, nag_cond_video=negative, nag_cond_audio=negative, **settings)


def chunked(graph):
    return graph.LTXVChunkFeedForward(model=graph.model, chunks=2, dim_threshold=0)


def tuned(graph):
    scales = {"video_scale": 0.5, "audio_scale": 1.0, "audio_to_video_scale": 1.0, "video_to_audio_scale": 1.0}
    return graph.LTX2AttentionTunerPatch(model=graph.model, blocks="", triton_kernels=False, **scales)


@pytest.mark.parametrize("place", ["before", "after"])
def test_kjnodes_patches_together_give_stocks_video_and_are_each_named(server, place):
    def patch(graph):
        for node in (nag, chunked, tuned):
            graph.model = node(graph)
        return graph.model

    (notice,) = compare(server, "2.3", **{place: patch})
    for title in ("LTX2_NAG", "LTXVChunkFeedForward", "LTX2AttentionTunerPatch"):
        assert f'from "{title}" (ComfyUI-KJNodes). ' in notice


def test_an_identity_node_that_patches_the_class_gives_stocks_video(server):
    """Last, as its patch stays for the life of the process."""
    (notice,) = compare(server, "2.3", after=lambda graph: graph.LTXReferenceEnable(model=graph.model))
    assert '"LTXReferenceEnable" (10S-Comfy-nodes)' in notice
