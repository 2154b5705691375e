"""What a server does with a prompt as it is queued: launchers for all, and early refusals."""

import json
from contextlib import contextmanager

import pytest
from browser.templates import nodes_of
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from support.comfy_server import PromptFailed
from support.graphs import LtxGraph, text_to_latent
from support.ltx_files import file_name

pytestmark = pytest.mark.comfyui

LAUNCHER = "SplitreelLauncher"
CUT, MISSING = "ltx-cut-short.safetensors", "ltx-missing.safetensors"


@contextmanager
def automatic(comfy, value):
    comfy.call("support.in_server:set_variable", name="SPLITREEL_AUTO", value=value)
    try:
        yield
    finally:
        comfy.call("support.in_server:set_variable", name="SPLITREEL_AUTO", value="")


def devices_given(comfy, prompt, **more):
    """Those of the launchers with which the server would run `prompt`. Only its first node runs."""
    prompt = {**prompt, "first": {"class_type": "PreviewAny", "inputs": {"source": ["text", 0]}}}
    prompt["text"] = {"class_type": "PrimitiveInt", "inputs": {"value": 1}}
    prompt_id = comfy.post("/prompt", {"prompt": prompt, "partial_execution_targets": ["first"], **more})["prompt_id"]
    comfy.wait(prompt_id)
    ran = comfy.get(f"/history/{prompt_id}")[prompt_id]["prompt"][2]
    return [node["inputs"]["devices"] for node in nodes_of(ran, LAUNCHER).values()]


def refusals(comfy, prompt):
    """The launcher's, as (input, text)."""
    with pytest.raises(PromptFailed) as refused:
        comfy.post("/prompt", {"prompt": prompt})
    (node,) = json.loads(str(refused.value))["node_errors"].values()
    return [(error["extra_info"]["input_name"], error["details"]) for error in node["errors"]]


def test_the_variable_means_what_people_expect_or_is_refused_by_name(comfy):
    prompt = text_to_latent(None, "never")
    meanings = {"true": ["auto"], "1": ["auto"], '"ON" ': ["auto"], "cpu:2": ["cpu:2"], "0": [], "off": [], "False": []}
    for value, devices in meanings.items():
        with automatic(comfy, value):
            assert devices_given(comfy, prompt) == devices, value
    with automatic(comfy, "ture"):
        ((_, text),) = refusals(comfy, prompt)
    assert 'SPLITREEL_AUTO is neither "on" nor "off", and its devices "ture" is not understood' in text


def test_the_users_own_launcher_is_never_overridden(comfy):
    bypassed = {"nodes": [], "definitions": {"subgraphs": [{"nodes": [{"type": LAUNCHER, "mode": 4}]}]}}
    with automatic(comfy, "cpu:2"):
        extra_data = {"extra_pnginfo": {"workflow": bypassed}}
        assert devices_given(comfy, text_to_latent(None, "never"), extra_data=extra_data) == []
        ((name, text),) = refusals(comfy, text_to_latent({"devices": "cpu;2"}, "never"))
    assert name == "devices" and '"cpu;2" is not understood' in text


def test_each_refusal_lies_on_its_own_input(comfy):
    graph = LtxGraph("2.5")
    devices = graph.PrimitiveString(value="cpu:2")
    graph.model = graph.SplitreelLauncher(model=graph.model, devices=devices, kernel="flash3")
    graph.vae = graph.model[1]
    graph.keep(graph.decode(graph.sample(graph.empty())[0]), "never")
    (vae, wire), (kernel, install) = refusals(comfy, graph.prompt)
    assert (vae, kernel) == ("vae", "kernel")
    assert wire.startswith("vae - The launcher") and "flash3 cannot run here: it needs a GPU" in install
    graph.prompt[devices.id]["inputs"]["value"] = "cpu;2"
    assert [name for name, _ in refusals(comfy, graph.prompt)] == ["vae", "devices"]


def test_a_refusal_to_plan_may_quote_half_an_emoji(comfy):
    with pytest.raises(PromptFailed, match='entry "a.b" is not a node'):
        comfy.post("/splitreel/plan", {"prompt": {"a\ud83db": 1}})


ODDITIES = {
    "loader": ["stock", "OwnType", "FalseType"],
    "unchosen_model": [None, CUT, file_name("2.5-other")],
    "unchosen_vae": [None, CUT, file_name("2.5-audio-vae")],
    "vae": [file_name("2.5-video-vae"), MISSING],
    "unchosen_decode": [False, True],
    "patch": [None, "LoraLoaderModelOnly", "LoraLoaderBypassModelOnly", "TestScaleOutputs"],
    "encodes": [False, True],
    "decodes": [True, False],
    "prefix": ["", "7:", "é "],
}
PLAIN = {name: values[0] for name, values in ODDITIES.items()}


def odd_prompt(loader, unchosen_model, unchosen_vae, vae, unchosen_decode, patch, encodes, decodes, prefix):
    graph = LtxGraph("2.5", connect=False)
    graph.vae = graph.VAELoader(vae_name=vae)

    def beside(chosen, unchosen):
        return graph.ComfySwitchNode(switch=True, on_true=chosen, on_false=unchosen)

    if unchosen_model:
        graph.model = beside(graph.model, graph.UNETLoader(unet_name=unchosen_model, weight_dtype="default"))
    if unchosen_vae:
        graph.vae = beside(graph.vae, graph.VAELoader(vae_name=unchosen_vae))
    if patch:
        lora = {"lora_name": file_name("lora"), "strength_model": 1.0} if "Lora" in patch else {}
        graph.model = getattr(graph, patch)(model=graph.model, **lora)
    video = graph.empty(64, 64, 1)
    if encodes:
        video = graph.VAEEncode(pixels=graph.image(), vae=graph.vae)
    if loader == "stock":
        video = graph.sample(video, steps=1, cfg=1.0)[0]
    else:
        model = getattr(graph, f"{loader}Loader")(name="ltx-2.safetensors")
        video = getattr(graph, f"{loader}Sampler")(model=model, positive=graph.positive)
    graph.keep(video, "latent")
    frames = graph.decode(video) if decodes else graph.image()
    if unchosen_decode:
        frames = beside(frames, graph.VAEDecode(samples=video, vae=graph.VAELoader(vae_name=CUT)))
    graph.keep(frames, "frames")
    prompt = {prefix + node_id: node for node_id, node in json.loads(json.dumps(graph.prompt)).items()}
    for link in (value for node in prompt.values() for value in node["inputs"].values() if isinstance(value, list)):
        link[0] = prefix + link[0]
    return prompt


def outputs_of(comfy, prompt):
    """The nodes whose outputs were made. ComfyUI runs those that are valid."""
    try:
        return set(comfy.wait(comfy.post("/prompt", {"prompt": prompt})["prompt_id"]))
    except PromptFailed as failure:
        return str(failure)


@settings(max_examples=12, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(oddities=st.fixed_dictionaries({name: st.sampled_from(values) for name, values in ODDITIES.items()}))
@example(oddities=PLAIN | {"loader": "OwnType"})
@example(oddities=PLAIN | {"loader": "FalseType"})
@example(oddities=PLAIN | {"vae": MISSING})
@example(oddities=PLAIN | {"unchosen_decode": True, "decodes": False})
@example(oddities=PLAIN | {"unchosen_model": CUT, "unchosen_vae": CUT, "encodes": True})
@pytest.mark.release
def test_with_launchers_for_all_no_graph_fails_where_stock_succeeds(comfy, oddities):
    comfy.call("prompts.in_server:add_oddities")
    prompt = odd_prompt(**oddities)
    stock = outputs_of(comfy, prompt)
    assert isinstance(stock, set) or oddities["vae"] == MISSING, stock
    if isinstance(stock, set):
        with automatic(comfy, "cpu:2"):
            assert outputs_of(comfy, prompt) == stock
