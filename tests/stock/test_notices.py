"""Each cause of an unsplit run in docs/stock-graphs.md names its node, and its fix is one that works."""

import json
import os
import re
import shutil

import pytest
from prompts.graphs import bypass_lora

from support import packs
from support.comfy_server import ComfyServer, PromptFailed
from support.graphs import LtxGraph, error
from support.ltx_files import FILES, file_name

pytestmark = pytest.mark.comfyui

SPLIT = {"devices": "cpu:2", "layout": "ulysses"}
STOP = SPLIT | {"fallback": "error"}  # the error has the notice's words, and no unsplit sampling follows


def change(how):
    return lambda graph: graph.make("stock.stand_ins:change", graph.model, how=how, nonce=os.urandom(4).hex())


def own_loader(graph):
    return graph.TestLoader(model_name=file_name("2.5"), vae_name=file_name("2.5-video-vae"), twist="setting")


def widening_lora(graph):
    return graph.LoraLoaderModelOnly(model=graph.lora(), lora_name="widening.safetensors", strength_model=1.0)


def quantised_merge(graph):
    other = graph.UNETLoader(unet_name=file_name("2.5-int8"), weight_dtype="default")
    return graph.TestMake(function="stock.culprits:merge_one_weight", arguments="{}", a=graph.lora(), b=other)


# By cause: what adds the responsible node, and words of the fix.
CAUSES = {
    "another family": (lambda graph: graph.TestOddLoader(how="not_ltx"), "Bypass the launcher"),
    "a loader that changes the model": (own_loader, "Remove"),
    "a patched class": (change("class_method"), "Remove"),
    "a hook": (change("hook"), "Remove"),
    "an edited weight": (change("edited_weight"), "Remove"),
    "an edited setting": (change("setting"), "Remove"),
    "a patch outside the blocks": (lambda graph: graph.TestScaleOutputs(model=graph.model), "Remove"),
    "an attention override": (change("attention_override"), "ComfyUI's flags"),
    "a patch that holds a model": (change("holding_the_patcher"), "Remove"),
    "a patch with hidden state": (change("by_hidden_state"), "Remove"),
    "a module around a LoRA": (change("hiding_a_lora"), "Remove"),
    "an injected LoRA": (bypass_lora, "Load LoRA"),
    "a LoRA that widens a layer": (widening_lora, "changes that weight's shape, so save the patched model"),
    "a file's own attention": (lambda graph: graph.TestOddLoader(how="layer_attention"), "Model Attention Backend"),
    "a quantised merge": (quantised_merge, "save it and load that"),
    "ComfyUI's guidance split": (lambda graph: graph.make("stock.stand_ins:split_guidance", graph.model), "remove"),
}


@pytest.fixture(scope="module")
def prepared(comfy):
    comfy.call("stock.culprits:prepare")


def titled(graph, node):
    graph.prompt[node.id]["_meta"] = {"title": "The culprit"}
    return node


def sampling(launcher, before=None, seed=0, keep="never"):
    """With an innocent LoRA behind whatever `before` adds."""

    def both(graph):
        graph.model = titled(graph, before(graph)) if before else graph.model
        return graph.lora(0.5)

    graph = LtxGraph("2.5", launcher, both, connect=False)
    graph.keep(graph.sample(graph.empty(), seed=seed)[0], keep)
    return graph.prompt


def named_in(text):
    return set(re.findall(r'(?:from| or) "([^"]+)" \(', text))


def refusal(comfy, prompt):
    try:
        with pytest.raises(PromptFailed, match="cannot be split") as failure:
            comfy.run(prompt)
    finally:
        comfy.call("stock.stand_ins:undo")
    return str(failure.value)


def notices(server, prompt):
    server.wait(prompt_id := server.queue(prompt))
    return " ".join(server.notices(prompt_id))


@pytest.mark.parametrize("cause", CAUSES)
def test_the_notice_names_the_node_and_no_other(comfy, prepared, cause):
    add, fix = CAUSES[cause]
    text = refusal(comfy, sampling(STOP, add))
    assert named_in(text) == {"The culprit"} and fix in text, text


def test_a_node_in_another_branch_is_named_for_its_edit_of_the_shared_model(comfy):
    graph = LtxGraph("2.5", connect=False)
    edited = titled(graph, change("edited_weight")(graph))
    graph.model = graph.SplitreelLauncher(model=graph.model, **STOP)
    late = graph.TestMake(function="stock.culprits:first", arguments="{}", a=graph.empty(), b=edited)
    graph.keep(graph.sample(late)[0], "never")
    assert "The culprit" in named_in(refusal(comfy, graph.prompt))


def test_a_vae_of_another_family_is_named_by_its_loader(comfy):
    graph = LtxGraph("2.5")
    vae = titled(graph, graph.VAELoader(vae_name="pixel_space"))
    graph.keep(graph.SplitreelLauncher(vae=vae, **STOP)[1], "never")
    assert named_in(refusal(comfy, graph.prompt)) == {"The culprit"}


def test_a_patch_is_named_on_a_cluster(comfy):
    file = comfy.base / "user/splitreel/clusters.json"
    file.parent.mkdir(exist_ok=True)
    home = {"address": "127.0.0.1", "devices": "cpu", "hosts": {"attic": 1}}  # refused before anything listens
    file.write_text(json.dumps({"version": 1, "clusters": {"home": home}}))
    try:
        text = refusal(comfy, sampling({"devices": "cluster:home", "fallback": "error"}, change("by_position")))
    finally:
        file.unlink()
    assert named_in(text) == {"The culprit"} and "choose devices on this one" in text


def test_a_changed_file_is_named_by_its_loader(comfy):
    file = comfy.models / "diffusion_models/changing.safetensors"

    def write(name):
        shutil.copy(comfy.models / FILES[name], file.with_suffix(".new"))
        file.with_suffix(".new").replace(file)

    def load(graph):
        return graph.UNETLoader(unet_name=file.name, weight_dtype="default")

    write("2.5")
    comfy.run(sampling(None, load))
    write("2.5-other")
    assert named_in(refusal(comfy, sampling(STOP, load))) == {"The culprit"}


@pytest.mark.parametrize("how", ["hook", "edited_weight"])
def test_once_its_node_is_removed_a_changed_model_is_loaded_afresh_and_split(comfy, how):
    seed = comfy.fresh_seed()
    comfy.run(sampling(None, seed=seed, keep="stock"))
    try:
        assert named_in(notices(comfy, sampling(SPLIT, change(how), seed))) == {"The culprit"}
        assert not notices(comfy, sampling(SPLIT, seed=seed, keep="launched"))
    finally:
        comfy.call("stock.stand_ins:undo")
    assert error(comfy, "launched", "stock") <= 1e-4


def test_what_a_run_without_a_launcher_has_left_costs_one_unsplit_run(comfy):
    try:
        comfy.run(sampling(None, change("hook")))
        assert "The next run loads the model afresh" in notices(comfy, sampling(SPLIT, seed=comfy.fresh_seed()))
        assert not notices(comfy, sampling(SPLIT, seed=comfy.fresh_seed()))
    finally:
        comfy.call("stock.stand_ins:undo")


def test_once_its_node_is_removed_a_patched_class_calls_for_a_restart_and_one_load(comfy):
    def loaded_afresh(prompt):
        comfy.wait(prompt_id := comfy.queue(prompt))
        (notice,) = comfy.notices(prompt_id)
        assert "Restart ComfyUI" in notice and "Remove" not in notice
        messages = dict(comfy.get(f"/history/{prompt_id}")[prompt_id]["status"]["messages"])
        return "1" not in messages["execution_cached"]["nodes"]

    try:
        assert "Remove that node" in notices(comfy, sampling(SPLIT, change("class_method")))
        assert [loaded_afresh(sampling(SPLIT, seed=comfy.fresh_seed())) for _ in range(3)] == [True, False, False]
    finally:
        comfy.call("stock.stand_ins:undo")


def test_a_patch_that_leaves_with_its_node_causes_no_load(comfy):
    assert notices(comfy, sampling(SPLIT, lambda graph: graph.TestScaleOutputs(model=graph.model), comfy.fresh_seed()))
    comfy.wait(prompt_id := comfy.queue(sampling(SPLIT, seed=comfy.fresh_seed())))
    assert "1" in dict(comfy.get(f"/history/{prompt_id}")[prompt_id]["status"]["messages"])["execution_cached"]["nodes"]


@pytest.mark.packs
@pytest.mark.release
def test_real_packs_that_leave_their_changes_behind(tmp_path):
    folders = [packs.FOLDER / name for name in ("ComfyUI-CacheDiT", "10S-Comfy-nodes")]
    if not all(folder.is_dir() for folder in folders):
        pytest.skip(f"{folders[0].name} or {folders[1].name} not found: set COMFYUI_PACKS")

    def cache_dit(graph):
        return graph.CacheDiT_LTX2_Optimizer(
            model=graph.model, enable=True, warmup_steps=3, skip_interval=2, noise_scale=0.0, print_summary=False
        )

    with ComfyServer(tmp_path / "base", ["--use-pytorch-cross-attention"], packs=folders) as server:
        assert not notices(server, sampling(SPLIT, cache_dit))
        assert not notices(server, sampling(SPLIT, seed=1))
        assert named_in(notices(server, sampling(SPLIT, packs.reference_identity))) == {"The culprit"}
        text = notices(server, sampling(SPLIT, seed=2))
        assert "from the pack 10S-Comfy-nodes" in text and "Restart ComfyUI" in text and "Remove" not in text


@pytest.mark.packs
@pytest.mark.release
def test_an_stg_guider_with_a_weak_guide_is_named(tmp_path):
    if packs.MISSING:
        pytest.skip(packs.MISSING)
    graph = packs.graph_with("2.3", STOP, after=[packs.stg])
    inputs = {"positive": graph.positive, "negative": graph.negative, "vae": graph.vae}
    guide = graph.LTXVAddGuide(**inputs, latent=graph.empty(), image=graph.image(), frame_idx=0, strength=0.5)
    graph.positive, graph.negative = guide[0], guide[1]
    graph.keep(graph.sample(guide[2])[0], "never")
    with packs.server_with_packs(tmp_path) as server:
        named = named_in(refusal(server, graph.prompt))
    assert named and named <= {"STGGuider", "LTXVApplySTG"}
