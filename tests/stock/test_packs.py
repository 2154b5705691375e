"""Real node packs beside the launcher. They change ComfyUI as they load, so they get a server of their own."""

import json
from functools import partial

import pytest
from browser.templates import without_launchers

from prompts import graphs
from splitreel.prompts.rewiring import rewire
from splitreel.workers.caller import executors
from support import packs
from support.graphs import LtxGraph, error
from support.wan_graphs import assert_as_stock, wan_file

pytestmark = [pytest.mark.comfyui, pytest.mark.packs]

TWO = {"devices": "cpu:2", "layout": "ulysses"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if packs.MISSING:
        pytest.skip(packs.MISSING)
    executors.stop_workers()  # this process's own pools, whose memory a second server needs
    with packs.server_with_packs(tmp_path_factory.mktemp("packs")) as server:
        yield server


def run(server, name, launcher, before=(), after=(), family="2.3", connect=False, **sampling):
    """Sample and decode, and return the notices."""
    graph = packs.graph_with(family, launcher, before, after, connect)
    video, audio = graph.sample(graph.empty(), **sampling)
    graph.keep(graph.decode(video), name)
    graph.keep(audio or video, f"{name} sound")
    server.wait(prompt_id := server.queue(graph.prompt))
    return server.notices(prompt_id)


def difference(server, first, second):
    pairs = [(first + part, second + part) for part in ("", " sound")]
    return max(server.call("support.in_server:compare_kept", first=a, second=b)["absolute"] for a, b in pairs)


def assert_split_as_stock(server, loaders=(), patches=(), launcher=(), **options):
    """With the patches ahead of the launcher on two workers, and behind it on three."""
    run(server, "stock", None, [*loaders, *patches], **options)
    limit = 5e-3 if packs.sage in patches else 1e-4  # that node rounds to float16
    for devices, before, after in [("cpu:2", patches, ()), ("cpu:3", (), patches)]:
        calls, settings = server.pool(devices)["calls"], {"devices": devices, "layout": "ulysses", **dict(launcher)}
        assert run(server, "launched", settings, [*loaders, *before], after, **options) == []
        assert difference(server, "launched", "stock") <= limit, devices
        assert server.pool(devices)["calls"] > calls + 2
        assert f"on {devices[-1]} of {devices[-1]} workers" in server.pool(devices)["notes"]["layout"]


@pytest.mark.parametrize(
    ("loader", "family"),
    [
        (packs.kj_loaders, "2.5"),
        (packs.kj_checkpoint, "2.3"),
        (packs.low_vram_checkpoint, "2.3"),
        (packs.gguf_advanced, "2.5"),
    ],
)
@pytest.mark.release_except("kj_loaders")
def test_a_loader_runs_split(server, loader, family):
    assert_split_as_stock(server, [loader], [packs.power_lora] * (family == "2.5"), family=family)


@pytest.mark.parametrize("weights", ["auto", "shard", "stream"])
@pytest.mark.release_except("auto")
def test_a_gguf_file_runs_split_with_and_without_a_lora_and_is_not_copied(server, weights):
    for patches in ([LtxGraph.lora], []):
        assert_split_as_stock(
            server, [packs.gguf], patches, {"weights": weights}, family="2.5", connect=weights == "auto"
        )
    graph = packs.graph_with("2.5", {"devices": "cpu:2", "weights": weights}, [packs.gguf])
    arguments = json.dumps({"devices": "cpu:2", "method": "mapped_gguf_shares"})
    asked = graph.TestCall(
        function="stock.inspector:ask_workers", arguments=arguments, a=graph.sample(graph.empty())[0]
    )
    shares = json.loads(server.run(graph.prompt)[asked.id]["text"][0])
    assert all(shares) and min(min(each) for each in shares) == 1


@pytest.mark.parametrize(
    "patch",
    [
        packs.nag,
        packs.director,
        packs.sage,
        packs.sage_forward,
        packs.tuned,
        packs.stg,
        packs.stg_advanced,
        packs.multimodal,
    ],
)
@pytest.mark.release_except("nag")
def test_a_patch_runs_split_and_acts(server, patch):
    run(server, "without", None)
    assert_split_as_stock(server, patches=[patch])
    assert difference(server, "without", "stock") > 1e-2


@pytest.mark.parametrize(
    "patch", [packs.chunked, packs.torch_settings, packs.preview, packs.triton_vae, packs.lightricks_tiles]
)
@pytest.mark.release_except("chunked")
def test_a_node_for_speed_or_memory_runs_split(server, patch):
    assert_split_as_stock(server, patches=[patch])


@pytest.mark.release
def test_a_vae_that_has_run_with_its_patch_is_still_known_by_its_file(server):
    assert_split_as_stock(server, [packs.kj_vae], [packs.triton_vae])


def test_int8_convolutions_give_other_frames_so_they_decode_unsplit(server):
    patches = [packs.kj_vae, lambda graph: packs.triton_vae(graph, int8=True)]
    (notice,) = run(server, "launched", {"devices": "cpu:2"}, patches)
    run(server, "stock", None, patches)
    assert notice.startswith("Decoding runs unsplit") and '"PatchTritonVAE"' in notice
    assert difference(server, "launched", "stock") <= 1e-4


@pytest.mark.parametrize("cfg", [1.0, 3.0])
@pytest.mark.release_except("3.0")
def test_nag_keeps_the_batch_whole(server, cfg):
    run(server, "stock", None, [packs.nag], cfg=cfg)
    for layout in ("batch", "ring"):
        assert run(server, "launched", {"devices": "cpu:2", "layout": layout}, [packs.nag], cfg=cfg) == []
        assert difference(server, "launched", "stock") <= 1e-4


@pytest.mark.release_except("nag")
@pytest.mark.parametrize(
    "patch",
    [packs.nag, packs.director, packs.chunked, packs.tuned, packs.sage_forward, packs.stg, packs.multimodal],
)
def test_a_patch_gets_stocks_calls_where_guidance_branches_do_not_fit_in_one(server, patch):
    def short_of_memory(graph):
        return graph.make("stock.stand_ins:with_memory_factor", graph.model, factor=1e9, nonce=server.fresh_seed())

    run(server, "joined", None, [patch])
    try:
        assert_split_as_stock(server, [short_of_memory], [patch])
    finally:
        server.call("stock.stand_ins:undo")
    assert patch is not packs.nag or difference(server, "joined", "stock") > 1e-2


@pytest.mark.parametrize(("guider", "attention"), [(packs.stg, packs.sage), (packs.multimodal, packs.sage_forward)])
@pytest.mark.release
def test_all_of_them_together_run_split(server, guider, attention):
    patches = [
        packs.power_lora,
        packs.nag,
        packs.director,
        packs.chunked,
        packs.tuned,
        attention,
        packs.torch_settings,
        guider,
    ]
    assert_split_as_stock(server, [packs.kj_loaders, packs.gguf], patches, family="2.5")
    for files in server.call("stock.inspector:ask_workers", devices="cpu:2", method="files_imported"):
        assert any("av_model" in file for file in files)
        assert not [file for file in files if any(pack in file for pack in packs.PACKS)]


@pytest.mark.release
def test_the_tuners_fused_path_goes_past_the_sage_forward_as_it_does_in_stock(server):
    assert_split_as_stock(server, patches=[packs.tuned, packs.sage_forward])


@pytest.mark.release
def test_torch_settings_follow_each_sampling_to_the_workers(server):
    server.call("stock.inspector:ask_workers", devices="cpu:2", method="torch_settings")
    for patches in ([packs.torch_settings], []):
        run(server, "launched", {"devices": "cpu:2", "layout": "ulysses"}, patches, seed=server.fresh_seed())
        assert (
            server.call("stock.inspector:ask_workers", devices="cpu:2", method="torch_settings") == [bool(patches)] * 2
        )


def wan_nag(graph):
    settings = {"nag_scale": 5.0, "nag_alpha": 0.25, "nag_tau": 2.5}
    return graph.WanVideoNAG(model=graph.model, conditioning=graph.TestText(family="wan", seed=5), **settings)


def wan_chunked(graph):
    return graph.WanChunkFeedForward(model=graph.model, chunks=2, dim_threshold=1024)


def riflex(graph):
    latent = graph.EmptyHunyuanLatentVideo(width=112, height=80, length=9, batch_size=1)
    return graph.ApplyRifleXRoPE_WanVideo(model=graph.model, latent=latent, k=1)


def wan_sage(graph):
    return graph.WanVideoMemoryEfficientSageAttentionPatch(model=graph.model)


@pytest.mark.parametrize("kind", ["t2v", "i2v"])
@pytest.mark.parametrize("steps", [[wan_nag], [wan_sage], [riflex], [wan_sage, wan_nag, wan_chunked]])
@pytest.mark.release
def test_patches_of_wan_run_split(server, steps, kind):
    server.call("stock.wan_calls:write_files")
    assert assert_as_stock(server, kind, {"devices": "cpu:3", "layout": "ulysses"}, steps=steps) == []


@pytest.mark.parametrize("weights", ["auto", "stream"])
@pytest.mark.release
def test_wan_from_a_gguf_file_runs_split_with_a_lora(server, weights):
    def lora(graph):
        return graph.LoraLoaderModelOnly(model=graph.model, lora_name=wan_file("lora"), strength_model=0.8)

    server.call("stock.wan_calls:write_files")
    server.call("stock.with_packs:write_gguf", name=f"wan-{weights}.gguf", family="wan")
    options = {"loader": lambda graph: graph.UnetLoaderGGUF(unet_name=f"wan-{weights}.gguf"), "steps": [lora]}
    launcher = {"devices": "cpu:2", "layout": "ulysses", "weights": weights}
    assert assert_as_stock(server, "t2v", launcher, **options) == []


@pytest.mark.parametrize("build", graphs.GRAPHS)
@pytest.mark.release
def test_a_converted_prompt_gives_stocks_frames(server, build):
    prompt = build()[0].prompt
    server.run(without_launchers(prompt))
    server.call("support.in_server:keep_as", name="first", new_name="stock")
    rewire(prompt, "cpu:2")
    calls = server.pool("cpu:2")["calls"]
    server.post("/free", {"free_memory": True})  # or the result could come from ComfyUI's cache
    server.wait(prompt_id := server.queue(prompt))
    assert error(server, "first", "stock") <= 1e-4 and not server.notices(prompt_id)
    assert server.pool("cpu:2")["calls"] > calls + 2


def test_res4lyfs_write_to_the_loaded_model_reaches_the_other_branch(server):
    for name, launcher, writes in [("unchanged", None, False), ("stock", None, True), ("launched", TWO, True)]:
        server.post("/free", {"free_memory": True})  # the write stays in the loaded model
        graph = LtxGraph("video")
        models = [
            graph.ModelSamplingAdvanced(model=graph.model, scaling="linear", shift=3.0) if writes else graph.model
        ]
        latent = graph.empty()
        for model in [*models, graph.model]:
            graph.model = graph.SplitreelLauncher(model=model, **launcher) if launcher else model
            latent = graph.make("stock.stand_ins:empty_like", latent)
            texts = {"positive": graph.positive, "negative": graph.negative}
            settings = {"seed": 0, "steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
            latent = graph.KSampler(model=graph.model, latent_image=latent, **texts, **settings)
        graph.keep(latent, name)
        server.wait(prompt_id := server.queue(graph.prompt))
    server.post("/free", {"free_memory": True})
    assert error(server, "launched", "stock") <= 1e-4 < 1e-2 < error(server, "unchanged", "stock")
    assert not server.notices(prompt_id)


def test_cache_dit_skips_the_same_steps_around_a_split_model(server):
    """The pack stays in the loaded model, and starts afresh only if a setting has changed, as `summary` does."""
    server.call("stock.wan_calls:write_files")
    run(server, "without", None, steps=8, cfg=1.0)
    for name, launcher in [("first", TWO), ("stock", None), ("again", TWO | {"devices": "cpu:3"})]:
        calls = [server.pool(f"cpu:{count}")["calls"] for count in (2, 3)]
        assert (
            run(server, name, launcher, after=[partial(packs.cache_dit, summary=bool(launcher))], steps=8, cfg=1.0)
            == []
        )
        assert (calls != [server.pool(f"cpu:{count}")["calls"] for count in (2, 3)]) == bool(launcher)
    assert max(difference(server, name, "stock") for name in ("first", "again")) <= 1e-4
    assert difference(server, "without", "stock") > 1e-2
    calls = server.pool("cpu:2")["calls"]
    assert assert_as_stock(server, "t2v", TWO, steps=[packs.cache_dit], cfg=1.0) == []
    assert server.pool("cpu:2")["calls"] > calls
    server.post("/free", {"free_memory": True})  # its cache stays on the loaded model


@pytest.mark.parametrize(
    ("patch", "named"),
    [
        (packs.overlap_identity, '"LTXIdentityOverlapConditioning" (ComfyUI-BFSNodes)'),
        (packs.reference_identity, '"LTXReferenceEnable" (10S-Comfy-nodes)'),
    ],
)
@pytest.mark.release_except("overlap")
def test_an_identity_node_gives_stocks_video_and_is_named(server, patch, named):
    """Last, as their patches stay for the life of the process."""
    (notice,) = run(server, "launched", {"devices": "cpu:2"}, after=[patch])
    run(server, "stock", None, after=[patch])
    assert difference(server, "launched", "stock") <= 1e-4 and named in notice
