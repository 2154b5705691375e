"""ComfyUI as users start it: with dynamic VRAM, their flags, and its own template."""

import copy
import json

import pytest

from splitreel.prompts.rewiring import rewire
from support.comfy_server import ComfyServer
from support.ltx_files import file_name

pytestmark = pytest.mark.comfyui


@pytest.mark.parametrize(
    ("name", "dtype", "weights"),
    [
        ("2.5-int8", None, "auto"),
        ("2.3-fp8", None, "stream"),
        ("2.5", "float8_e4m3fn", "shard"),
        ("2.5", "bfloat16", "auto"),
    ],
)
@pytest.mark.release_except("int8")
def test_workers_hold_the_bits_that_the_dynamic_patcher_computes_with(comfy, name, dtype, weights):
    kinds = ["none", "lora", "diff"]
    report = comfy.call("stock.dynamic_vram:compare", name=name, dtype=dtype, kinds=kinds, weights=weights)
    assert {kind: each["differing"] for kind, each in report.items()} == dict.fromkeys(kinds, [])  # noqa: RUF024
    assert max(each["error"] for each in report.values()) < 1e-5


def test_a_call_that_runs_unsplit_still_fetches_its_blocks_ahead(comfy):
    assert comfy.call("stock.dynamic_vram:prefetches_when_unsplit") == [True, True]


def official_graph(server, model, lora, size, text):
    """With a LoRA behind its loader. `size` is that of the first stage. Returns the prompt and its nodes by class."""
    width, height, frames = size
    values = {
        "UNETLoader": {"unet_name": model},
        "LatentUpscaleModelLoader": {"model_name": file_name("upscaler")},
        "EmptyLTXVLatentVideo": {"width": width, "height": height, "length": frames},
        "LTXVEmptyLatentAudio": {"frames_number": frames},
        "CLIPTextEncode": text,
    }
    prompt = server.call("stock.official_graph:prompt", values=values)
    ids = {node["class_type"]: node_id for node_id, node in prompt.items()}
    for node in prompt.values():
        inputs = node["inputs"]
        if inputs.get("model") == [ids["UNETLoader"], 0]:
            inputs["model"] = ["900", 0]
        if "vae_name" in inputs:
            inputs["vae_name"] = file_name("2.5-audio-vae" if "audio" in inputs["vae_name"] else "2.5-video-vae")
    with_lora = {"model": [ids["UNETLoader"], 0], "lora_name": lora, "strength_model": 1.0}
    return prompt | {"900": {"class_type": "LoraLoaderModelOnly", "inputs": with_lora}}, ids


def call_node(function, arguments, **links):
    return {"class_type": "TestCall", "inputs": {"function": function, "arguments": json.dumps(arguments), **links}}


def run_both_ways(server, prompt, ids, devices, layout):
    """The frames' relative error, and the comparison of the weights."""
    frames = [ids["VAEDecodeTiled"], 0]
    server.run(prompt | {"901": call_node("support.in_server:keep", {"name": "stock"}, a=frames)}, 3000)
    prompt["901"] = call_node("support.in_server:keep", {"name": "launched"}, a=frames)
    server.post("/free", {"unload_models": True})
    stock_lora = copy.deepcopy(prompt["900"])
    rewire(prompt, devices)
    (launcher,) = (key for key, node in prompt.items() if node["class_type"] == "SplitreelLauncher")
    prompt[launcher]["inputs"]["layout"] = layout
    calls = server.pool(devices)["calls"]
    server.wait(prompt_id := server.queue(prompt), 3000)
    assert server.notices(prompt_id) == [] and server.pool(devices)["calls"] - calls >= 8 + 3
    assert "on 2 of 2 workers" in server.pool(devices)["notes"]["layout"]
    launched = prompt[ids["LTXVDualCFGGuider"]]["inputs"]["model"]
    prompt |= {"stock": stock_lora, "weights": call_node("stock.weight_bits:compare", {}, a=["stock", 0], b=launched)}
    weights = json.loads(server.run(prompt, 3000)["weights"]["text"][0])
    return server.call("support.in_server:compare_kept", first="launched", second="stock")["relative"], weights


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["classic", "dynamic"])
@pytest.mark.release_except("dynamic")
def test_the_official_two_stage_graph_with_a_lora_on_int8_runs_split_on_stocks_weights(comfy, is_dynamic):
    model = file_name("2.5-int8")
    prompt, ids = official_graph(comfy, model, file_name("lora"), (64, 64, 9), {"tokens": 11, "width": 192})
    comfy.post("/free", {"free_memory": True})  # or the loader's patcher could come from ComfyUI's cache
    comfy.call("stock.official_graph:use_dynamic_vram", is_on=is_dynamic)
    try:
        error, weights = run_both_ways(comfy, prompt, ids, "cpu:2", "ulysses")
    finally:
        comfy.call("stock.official_graph:use_dynamic_vram", is_on=False)
        comfy.post("/free", {"free_memory": True})
    print(error, weights)
    assert weights["is_dynamic"] == is_dynamic and "torch.int8" in weights["dtypes"] and weights["patched"] > 50
    assert weights["differing"] == [] and error < 0.02  # int8 rounds the activations too


@pytest.mark.gpu
def test_the_official_graph_at_released_size_in_a_server_with_default_flags(tmp_path):
    import torch

    devices = "0,1" if torch.cuda.device_count() > 1 else "0,0"
    with ComfyServer(tmp_path, environment={"SPLITREEL_TEST_FORK": "0"}, on_gpu=True) as server:
        names = {"model": "released-int8.safetensors", "lora": "released-lora.safetensors"}
        server.run({"1": call_node("stock.official_graph:write_released", names)}, 3000)
        prompt, ids = official_graph(server, *names.values(), (640, 352, 121), {"tokens": 256, "width": 6144})
        error, weights = run_both_ways(server, prompt, ids, devices, "ulysses")
    print(f"{error=}, {weights=}")
    assert weights["patched"] >= 48 * 6 and weights["differing"] == [] and error < 0.2
