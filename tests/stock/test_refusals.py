"""Bad input gets an error with the cause and the fix, and the next prompt works."""

import pytest

from support.comfy_server import PromptFailed
from support.graphs import LtxGraph, assert_next_prompt_is_right, text_to_latent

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
    "not_ltx": "a BaseModel model, which is not LTX.*Bypass",
}


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ("tpu", 'not understood. Use "auto"'),
        ("cuda:63", "names GPU 63"),
        ("cpu:5000", "asks for 5000 workers.*Use 1 to"),
        ("cluster:nowhere", "clusters.json does not exist"),
    ],
)
def test_bad_devices_are_refused(comfy, devices, message):
    with pytest.raises(PromptFailed, match=message):
        comfy.run(text_to_latent({"devices": devices}, "never"))
    assert_next_prompt_is_right(comfy, GOOD)


@pytest.mark.parametrize(
    ("how", "place"), [(how, "before") for how in PATCHES | MODELS] + [(how, "after") for how in PATCHES]
)
def test_with_fallback_set_to_error_what_cannot_be_split_is_named(comfy, how, place):
    def spoil(graph):
        return graph.make("stock.spoilers:spoil", graph.model, how=how)

    graph = LtxGraph("2.5", GOOD | {"fallback": "error"}, spoil if place == "before" else None)
    graph.model = spoil(graph) if place == "after" else graph.model
    graph.keep(graph.sample(graph.empty())[0], "never")
    with pytest.raises(PromptFailed, match=(PATCHES | MODELS)[how]):
        comfy.run(graph.prompt)
    assert_next_prompt_is_right(comfy, GOOD)


def test_a_kernel_that_cannot_run_is_refused_and_the_workers_stay(comfy):
    assert_next_prompt_is_right(comfy, GOOD)
    starts = comfy.pool("cpu:2")["starts"]
    with pytest.raises(PromptFailed, match="flash3 cannot run here: it needs a GPU. Set kernel to auto"):
        comfy.run(text_to_latent(GOOD | {"kernel": "flash3"}, "never"))
    assert_next_prompt_is_right(comfy, GOOD)
    assert comfy.pool("cpu:2")["starts"] == starts
