"""Bad input gets an error with the cause and the fix, and the next prompt works."""

import pytest

from support.comfy_server import PromptFailed
from support.graphs import LtxGraph, assert_next_prompt_is_right, error, text_to_latent

pytestmark = pytest.mark.comfyui

GOOD = {"devices": "cpu:2", "layout": "ulysses"}
PATCHES = {
    "block_patch": r'the block patch "dit" \(their_function\).*never meant to run.*Remove that.*fallback to unsplit',
    "attention_override": "cannot take the attention override their_function.*ComfyUI's flags",
    "object_patch": "cannot take the object patch .*proj_out.forward",
    "weight_function": "cannot take the weight patch on diffusion_model.proj_out.weight",
}
MODELS = {
    "no_loader": "a model that no stock loader gives.*Load Checkpoint",
    "foreign_loader": "a model that no stock loader gives",
    "changed_patcher": "interface has changed.*Update Splitreel",
    "forward_hook": "cannot take a hook on diffusion_model.proj_out .their_function.",
    "layer_attention": "attention that this file chooses for transformer_blocks.1.attn1",
    "not_ltx": "a BaseModel model, which the launcher does not split.*Bypass",
}


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ("tpu", "not understood. Use .*auto.*resets it"),
        ("cuda:63", "names GPU 63"),
        ("cpu:5000", "asks for 5000 workers.*Use 1 to"),
        ("cluster:nowhere", "clusters.json does not exist"),
    ],
)
def test_bad_devices_are_refused_when_queued(comfy, devices, message):
    with pytest.raises(PromptFailed, match=message):
        comfy.queue(text_to_latent({"devices": devices}, "never"))
    assert_next_prompt_is_right(comfy, GOOD)


@pytest.mark.parametrize(
    ("how", "place"), [(how, "before") for how in PATCHES | MODELS] + [(how, "after") for how in PATCHES]
)
@pytest.mark.release_except("block_patch", "no_loader", "layer_attention")
def test_with_fallback_set_to_error_what_cannot_be_split_is_named(comfy, how, place):
    def spoil(graph):
        return graph.make("stock.spoilers:spoil", graph.model, how=how)

    graph = LtxGraph("2.5", GOOD | {"fallback": "error"}, spoil if place == "before" else None)
    graph.model = spoil(graph) if place == "after" else graph.model
    graph.keep(graph.sample(graph.empty())[0], "never")
    with pytest.raises(PromptFailed, match=(PATCHES | MODELS)[how]):
        comfy.run(graph.prompt)
    assert_next_prompt_is_right(comfy, GOOD)


def test_an_output_that_nothing_feeds_is_refused_when_queued(comfy):
    graph = LtxGraph("2.5")
    graph.model = graph.SplitreelLauncher(model=graph.model)
    graph.vae = graph.model[1]
    graph.keep(graph.decode(graph.sample(graph.empty())[0]), "never")
    with pytest.raises(PromptFailed, match="vae output wired but not its vae input"):
        comfy.queue(graph.prompt)


def test_a_server_can_give_every_prompt_its_launchers(comfy):
    graph = LtxGraph("2.5", connect=False)
    graph.keep(graph.decode(graph.sample(graph.empty(), seed=comfy.fresh_seed())[0]), "frames")
    for devices in ("", "cpu:2"):
        comfy.call("support.in_server:set_variable", name="SPLITREEL_AUTO", value=devices)
        calls = comfy.pool("cpu:2")["calls"]
        try:
            comfy.run(graph.prompt)
        finally:
            comfy.call("support.in_server:set_variable", name="SPLITREEL_AUTO", value="")
        assert (comfy.pool("cpu:2")["calls"] > calls) == bool(devices)
        comfy.call("support.in_server:keep_as", name="frames", new_name=f"with {devices}")
    assert error(comfy, "with cpu:2", "with ") <= 1e-4


def test_a_kernel_that_cannot_run_is_refused_and_the_workers_stay(comfy):
    assert_next_prompt_is_right(comfy, GOOD)
    starts = comfy.pool("cpu:2")["starts"]
    with pytest.raises(PromptFailed, match="flash3 cannot run here: it needs a GPU. Set kernel to auto"):
        comfy.run(text_to_latent(GOOD | {"kernel": "flash3"}, "never"))
    assert_next_prompt_is_right(comfy, GOOD)
    assert comfy.pool("cpu:2")["starts"] == starts
