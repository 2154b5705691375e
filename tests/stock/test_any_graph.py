"""A graph that runs without the launcher runs with it, and gives the same video. What runs unsplit says so."""

import json
import re
from contextlib import closing
from functools import partial

import pytest
import websocket
from safetensors.torch import load_file

from support.graphs import LtxGraph, assert_next_prompt_is_right, error
from support.ltx_files import file_name
from support.packs import skip_layers

pytestmark = pytest.mark.comfyui

SPLIT = {"devices": "cpu:2", "layout": "ulysses"}
# By stand-in: how often a call gathers all tokens, before its output.
# Stock layers inside unknown code split again, and gather too.
SPLIT_CHANGES = {
    "by_position": 4,
    "by_batch": 4,
    "by_earlier_calls": 4,
    "by_global_generator": 4,
    "on_late_steps": 3,
    "wrapped_forward": 5,
    "wrapping_module": 4,
    "block_patch": 0,
    "around_block": 2,
    "swapping_attention": 1,
    "known_by_batch": 0,
    "known_mask": 0,
    "known_fused_path": 0,
    "known_inlining": 0,
    "known_attention": 0,
    "merge": 0,
    "outer_forward": 0,
    "setting_on_a_layer": 4,
}
# By stand-in: what the notice says.
UNSPLIT_CHANGES = {
    "by_hidden_state": "it keeps its state in a deque",
    "by_rank": "it takes other branches on other workers",
    "holding_the_patcher": "Patcher. Remove that node",
    "known_but_changed": "split, it gives a result that differs",
    "hiding_a_lora": 'the object patch "diffusion_model.transformer_blocks.1.attn1"',
    "instance_method": "a replaced diffusion_model._prepare_timestep",
    "class_method": "a replaced LTXAVModel._process_input",
    "module_function": "a replaced comfy.ldm.lightricks.model.get_timestep_embedding",
    "hook": "a hook on diffusion_model.proj_out",
    "edited_weight": "the weight proj_out.weight, which differs",
    "setting": "the setting timestep_scale_multiplier",
    "setting_on_late_steps": "the setting norm_out.eps",
    "torch_function": "a replaced torch.nn.functional.scaled_dot_product_attention",
    "comfy_function": "a replaced comfy.ldm.common_dit.rms_norm",
    "other_torch_function": "a changed torch.nn.functional.silu",
    "lora_function": "a LoRA under a replaced",
    "deleted_block": "the removal of transformer_blocks.1",
    "swapped_norm": "the layer norm_out",
    "edited_row": "the weight proj_out.weight, which differs",
    "weight_on_late_steps": "the weight proj_out.weight, which differs",
    "layer_from_outside": "a call of the network's Linear from outside",
    "holding_a_view": "it holds a view of another tensor",
    "setting_on_comfy": "it uses comfy.model_management.their_scale",
    "counter_on_comfy": "it keeps its state in comfy.utils.their_count",
    "setting_in_environment": "it uses the environment's variables",
    "global_hook": "a hook or a mode that sees every layer",
    "attention_override": "attention override",
    "injection": 'the injection "theirs"',
    "weight_function": "the weight patch on diffusion_model.proj_out",
}


def run(comfy, graph, devices="cpu:2"):
    """The launcher's notices, and how many calls reached the workers."""
    calls = comfy.pool(devices)["calls"]
    try:
        comfy.wait(prompt_id := comfy.queue(graph.prompt))
    finally:
        if "stand_ins:change" in json.dumps(graph.prompt):
            comfy.call("stock.stand_ins:undo")
    return comfy.notices(prompt_id), comfy.pool(devices)["calls"] - calls


def sampled(comfy, launcher, name, before=None, after=None, seed=0, connect=False):
    graph = LtxGraph("2.5", launcher, before, connect)
    graph.model = after(graph) if after else graph.model
    graph.keep(graph.sample(graph.empty(), seed=seed, sampler="euler_ancestral")[0], name)
    return run(comfy, graph, (launcher or SPLIT)["devices"])


def notices_of_change(comfy, how, launchers):
    """Yields the notices of a stand-in before the first launcher and after the second, each equal to stock."""

    def change(graph):
        changed = graph.make("stock.stand_ins:change", graph.model, how=how, nonce=comfy.fresh_seed())
        return graph.LoraLoaderModelOnly(model=changed, lora_name=file_name("lora"), strength_model=0.5)

    seed = comfy.fresh_seed()
    sampled(comfy, None, "unchanged", lambda graph: graph.lora(0.5), seed=seed)
    sampled(comfy, None, "stock", change, seed=seed)
    assert error(comfy, "stock", "unchanged") > 1e-2
    for place, launcher in zip(("before", "after"), launchers, strict=True):
        notices, _ = sampled(comfy, launcher, "launched", **{place: change}, seed=seed)
        assert error(comfy, "launched", "stock") <= 1e-4, (place, notices)
        yield notices
    notices, calls = sampled(comfy, launcher, "launched", after=lambda graph: graph.lora(0.5), seed=seed)
    assert not notices and calls and error(comfy, "launched", "unchanged") <= 1e-4, "it left a trace"


@pytest.mark.parametrize("how", SPLIT_CHANGES)
@pytest.mark.release_except("by_position", "block_patch")
def test_a_patch_on_a_block_runs_split_and_gives_stocks_video_and_leaves_no_trace(comfy, how):
    # A layout that divides the batch must give way where a patch needs all of it.
    launchers = [
        SPLIT | {"layout": "batch" if "batch" in how else "ulysses"},
        {"devices": "cpu:3", "layout": "ulysses"},
    ]
    for launcher, notices in zip(launchers * 2, notices_of_change(comfy, how, launchers), strict=False):
        collectives = comfy.call("stock.inspector:last_collectives", devices=launcher["devices"])
        assert notices == []
        if launcher["layout"] == "ulysses":
            assert collectives["gather"] - 1 == SPLIT_CHANGES[how] and collectives["ulysses_in"]


@pytest.mark.parametrize("how", UNSPLIT_CHANGES)
@pytest.mark.release_except("class_method", "edited_row")
def test_other_code_runs_unsplit_and_gives_stocks_video_and_is_named_and_leaves_no_trace(comfy, how):
    for (notice,) in notices_of_change(comfy, how, [SPLIT, SPLIT]):
        assert notice.startswith("Sampling runs unsplit") and UNSPLIT_CHANGES[how] in notice


@pytest.mark.parametrize("how", ["around_block", "block_patch", "known_mask"])
@pytest.mark.parametrize(
    "launcher", [{"weights": "shard"}, {"weights": "stream", "layout": "ring"}, {"layout": "single"}]
)
@pytest.mark.release
def test_patches_work_with_other_weights_modes_and_layouts(comfy, how, launcher):
    assert list(notices_of_change(comfy, how, [SPLIT | launcher] * 2)) == [[], []]


def test_the_notice_names_each_node_on_the_launcher_and_in_the_log_at_every_run(comfy):
    def build():
        graph = LtxGraph("2.5", SPLIT, lambda graph: graph.TestScaleOutputs(model=graph.model))
        graph.keep(graph.sample(graph.empty(), seed=comfy.fresh_seed())[0], "never compared")
        (patch,) = [node for node in graph.prompt.values() if node["class_type"] == "TestScaleOutputs"]
        patch["_meta"] = {"title": "My <b>patch</b>"}
        return graph

    assert_next_prompt_is_right(comfy, SPLIT)
    address = f"ws://127.0.0.1:{comfy.port}/ws?clientId={comfy.client_id}"
    for _ in range(2):  # the second time, the launcher's output is cached
        with closing(websocket.create_connection(address, timeout=120, http_no_proxy=["127.0.0.1"])) as events:
            prompt_id = comfy.queue(build().prompt)
            while (event := json.loads(events.recv()))["type"] != "splitreel.summary":
                pass
        comfy.wait(prompt_id)
        (notice,) = comfy.notices(prompt_id)
        assert re.search(
            r'proj_out.forward" and 1 more, from "My <b>patch</b>" \(probe_pack\). Remove that node', notice
        )
        assert list(event["data"]["nodes"].values()) == [f"{notice}\nNo work reached the workers in this run"]
        assert comfy.log.read_text().rpartition("got prompt")[2].count(notice) == 1
    assert comfy.pool("cpu:2")["models"] == 0


def test_a_patch_made_behind_the_launcher_still_works_once_that_is_gone(comfy):
    assert comfy.call("stock.weak_patch:outlives_the_launcher") == {"error": 0, "keeps_link": False}


@pytest.mark.release
def test_skip_layer_guidance_runs_split(comfy):
    sampled(comfy, None, "stock", skip_layers, connect=True)
    for devices, place in [("cpu:2", "before"), ("cpu:3", "after")]:
        notices, calls = sampled(comfy, SPLIT | {"devices": devices}, "launched", **{place: skip_layers}, connect=True)
        assert error(comfy, "launched", "stock") <= 1e-4 and calls and not notices


def test_comfyuis_own_guidance_split_leaves_the_work_to_a_launcher_before_it(comfy):
    sampled(comfy, None, "stock")
    notices, calls = sampled(
        comfy, SPLIT, "launched", after=lambda graph: graph.make("stock.stand_ins:split_guidance", graph.model)
    )
    assert error(comfy, "launched", "stock") <= 1e-4 and calls and not notices


@pytest.mark.release
def test_a_merge_of_two_files_runs_split_and_sends_no_weight(comfy):
    def merged(graph):
        other = graph.UNETLoader(unet_name=file_name("2.5-other"), weight_dtype="fp8_e4m3fn")
        other = graph.LoraLoaderModelOnly(model=other, lora_name=file_name("lora"), strength_model=1.0)
        return graph.ModelMergeSimple(model1=graph.model, model2=other, ratio=0.6)

    sampled(comfy, None, "unmerged")
    sampled(comfy, None, "stock", merged)
    for devices, place in [("cpu:2", "before"), ("cpu:3", "after")]:
        notices, calls = sampled(comfy, SPLIT | {"devices": devices}, "launched", **{place: merged})
        assert error(comfy, "launched", "stock") <= 1e-4 < 1e-2 < error(comfy, "unmerged", "stock")
        assert calls and not notices


def test_a_patch_on_another_branch_leaves_this_one_split(comfy):
    seed = comfy.fresh_seed()
    sampled(comfy, None, "stock", seed=seed)
    sampled(comfy, None, "other branch", lambda graph: graph.TestScaleOutputs(model=graph.model), seed=seed)
    notices, calls = sampled(comfy, SPLIT, "launched", seed=seed)
    assert not notices and calls and error(comfy, "launched", "stock") <= 1e-4


@pytest.mark.release
def test_a_compile_node_compiles_the_workers_blocks_once(comfy):
    seed, graphs = comfy.fresh_seed(), []

    def patched(graph):
        graph.model = graph.make("stock.stand_ins:change", graph.model, how="known_mask", nonce=comfy.fresh_seed())
        return graph.lora()

    def compiled(graph):
        return graph.make("stock.stand_ins:compile_blocks", patched(graph))

    sampled(comfy, None, "stock", patched, seed=seed)
    for place in ("before", "after"):
        notices, calls = sampled(comfy, SPLIT, "launched", **{place: compiled}, seed=seed)
        assert not notices and calls and error(comfy, "launched", "stock") <= 1e-4
        graphs.append(comfy.call("stock.inspector:ask_workers", devices="cpu:2", method="compiled_graphs"))
    assert graphs[0] == graphs[1] and min(graphs[0]) > 0


@pytest.mark.parametrize("patched", [False, True], ids=["split", "unsplit"])
def test_a_lora_hook_on_one_prompt_gives_stocks_video(comfy, patched):
    for name, launcher, hooked in [("plain", None, False), ("stock", None, True), ("launched", SPLIT, True)]:
        graph = LtxGraph("2.5", launcher, connect=False)
        graph.model = graph.TestScaleOutputs(model=graph.model) if patched else graph.model
        graph.positive = graph.make("stock.stand_ins:with_lora_hook", graph.positive) if hooked else graph.positive
        graph.keep(graph.sample(graph.empty())[0], name)
        notices, calls = run(comfy, graph)
    assert (bool(notices), bool(calls)) == (patched, not patched)
    assert error(comfy, "launched", "stock") <= 1e-4 < 1e-2 < error(comfy, "plain", "stock")


def test_a_launched_model_saves_the_same_file(comfy):
    for name, launcher in [("stock", None), ("launched", SPLIT)]:
        graph = LtxGraph("2.5", launcher)
        graph.ModelSave(model=graph.lora(), filename_prefix=f"saved/{name}")
        comfy.run(graph.prompt)
    stock, launched = (load_file(next(comfy.output.glob(f"saved/{name}*"))) for name in ("stock", "launched"))
    assert stock.keys() == launched.keys() and all(stock[key].equal(launched[key]) for key in stock)


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize(
    ("how", "named"),
    [
        ("hook", "a hook on decoder.conv_in"),
        ("edited_weight", "the weight decoder.conv_in.conv.weight"),
        ("setting", "the setting decoder.conv_in.conv.padding_mode"),
        ("torch_function", "a replaced torch.nn.functional.silu"),
        ("own_decode", "a replaced vae.decode"),
        ("other_dtype", None),
    ],
)
@pytest.mark.release_except("before")
def test_a_changed_vae_gives_stocks_frames(comfy, how, named, place):
    for name, launched in [("stock", False), ("launched", True)]:
        graph = LtxGraph("2.3")
        changed = partial(graph.make, "stock.stand_ins:change_vae", how=how, nonce=comfy.fresh_seed())
        vae = changed(graph.vae) if place == "before" else graph.vae
        vae = graph.SplitreelLauncher(model=graph.model, vae=vae, **SPLIT)[1] if launched else vae
        vae = changed(vae) if place == "after" else vae
        latent = graph.make("decode.stock_vaes:latent_output", shape=[1, 2, 4, 4])
        graph.keep(graph.VAEDecode(samples=latent, vae=vae), name)
        notices, calls = run(comfy, graph)
    assert error(comfy, "launched", "stock") <= 1e-4
    assert [named in notice for notice in notices] == [True] * bool(named) and bool(calls) != bool(named)


@pytest.mark.parametrize(
    ("twist", "named"),
    [
        ("none", None),
        ("setting", "Sampling runs unsplit.*the setting timestep_scale_multiplier.*, from .TestLoader. .probe_pack."),
        ("weight", "Decoding runs unsplit.*a vae that no stock loader gives, from .TestLoader."),
    ],
)
@pytest.mark.release_except("none")
def test_another_packs_loader_is_split_if_it_gives_what_a_stock_loader_would(comfy, twist, named):
    def load(graph):
        loader = graph.TestLoader(model_name=file_name("2.5"), vae_name=file_name("2.5-video-vae"), twist=twist)
        graph.vae = loader[1]
        return loader

    for name, launcher in [("stock", None), ("launched", SPLIT)]:
        graph = LtxGraph("2.5", launcher, load, connect=False)
        graph.model = graph.lora()
        graph.keep(graph.VAEDecode(samples=graph.sample(graph.empty(frames=9))[0], vae=graph.vae), name)
        notices, calls = run(comfy, graph)
    assert error(comfy, "launched", "stock") <= 1e-4 and calls
    assert [bool(re.match(named, notice)) for notice in notices] == [True] * bool(named)
