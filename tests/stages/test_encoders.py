"""The launcher's clip against the loader's own, in one prompt of a real server."""

import json

import pytest

from support.comfy_server import PromptFailed
from support.graphs import Graph

pytestmark = pytest.mark.comfyui

TEXT = "a (red:1.4) fox in the (snow:0.7)"
LORA = "tiny-umt5-lora.safetensors"


@pytest.fixture(scope="module", autouse=True)
def files(comfy):
    comfy.call("stages.encoders:write")


def plain(graph, clip):
    return clip


def lora(graph, clip):
    model = graph.UNETLoader(unet_name="tiny-ltx-2.5-transformer.safetensors", weight_dtype="default")
    return graph.LoraLoader(model=model, clip=clip, lora_name=LORA, strength_model=0, strength_clip=0.8)[1]


def earlier_layer(graph, clip):
    return graph.CLIPSetLastLayer(clip=clip, stop_at_clip_layer=-2)


def hook(graph, clip, schedule=False):
    hooks = graph.CreateHookLora(lora_name=LORA, strength_model=0, strength_clip=0.6)
    first = graph.CreateHookKeyframe(strength_mult=1.0, start_percent=0.0)
    second = graph.CreateHookKeyframe(strength_mult=0.3, start_percent=0.5, prev_hook_kf=first)
    hooks = graph.SetHookKeyframes(hooks=hooks, hook_kf=second)
    return graph.SetClipHooks(clip=clip, hooks=hooks, apply_to_conds=False, schedule_clip=schedule)


def scheduled_hook(graph, clip):
    return hook(graph, clip, schedule=True)


def object_patch(graph, clip):
    return graph.make("stages.encoders:halve_a_layer", clip)


def subclass(graph, clip):
    return graph.make("stages.encoders:as_subclass", clip)


def run(comfy, name, launcher, before=plain, after=plain, loader="load"):
    """The comparison, the number of calls that the workers got, and the notices."""
    graph, devices = Graph(), launcher["devices"]
    clip = before(graph, graph.make(f"stages.encoders:{loader}", name=name))
    launched = graph.SplitreelLauncher(clip=clip, **launcher)[2]
    text = f"{TEXT} {comfy.fresh_seed()}"
    a, b = (graph.CLIPTextEncode(clip=after(graph, each), text=text) for each in (launched, clip))
    result = graph.TestCall(function="stages.encoders:compare", arguments="{}", a=a, b=b)
    calls = comfy.pool(devices)["calls"]
    outputs = comfy.wait(prompt := comfy.queue(graph.prompt))
    return json.loads(outputs[result.id]["text"][0]), comfy.pool(devices)["calls"] - calls, comfy.notices(prompt)


@pytest.fixture
def rigged(comfy):
    """rigged(devices, ...) has those workers running, under a rig for the length of the test."""
    used = set()

    def prepare(devices, **rig):
        used.add(devices)
        comfy.call("stages.encoders:prepare", devices=devices, **rig)

    yield prepare
    for devices in used:
        comfy.call("stages.encoders:prepare", devices=devices)


@pytest.mark.parametrize(
    ("name", "before", "after", "entries"),
    [
        ("umt5", plain, plain, 1),
        ("umt5", lora, earlier_layer, 1),
        ("umt5", plain, hook, 1),
        ("umt5", plain, scheduled_hook, 2),
        ("umt5-fp8", plain, plain, 1),
        ("umt5-fp8", plain, lora, 1),
        ("gemma", plain, plain, 1),
        ("gemma4", plain, plain, 1),
    ],
)
@pytest.mark.release_except("umt5-lora", "fp8-plain-lora", "gemma")
def test_workers_encode_what_stock_does(comfy, rigged, name, before, after, entries):
    rigged("cpu:2")
    result, calls, notices = run(comfy, name, {"devices": "cpu:2"}, before, after)
    assert result["error"] <= 1e-4 and (result["entries"], calls, notices) == (entries, entries, [])


@pytest.mark.parametrize("name", ["umt5", "umt5-fp8"])
@pytest.mark.release_except("fp8")
def test_unequal_workers_divide_the_tokens_and_spread_the_layers(comfy, rigged, name):
    rigged("cpu:3", strict=True, copies=True, slowdowns=[1, 3, 1.5])
    result, calls, notices = run(comfy, name, {"devices": "cpu:3", "weights": "shard"}, after=lora)
    assert result["error"] <= 1e-4 and (calls, notices) == (1, [])
    costs = comfy.call("stages.encoders:last_call", devices="cpu:3")
    assert [cost["collectives"]["text"] for cost in costs] == [6 * 6] * 3  # q, k, v, attention, o, feed-forward
    assert all(cost["bytes_sent"]["weights"] for cost in costs)
    assert costs[0]["bytes_sent"]["text"] > costs[1]["bytes_sent"]["text"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loader": "load_own_way"}, "a text encoder that no stock loader gives"),
        ({"after": object_patch}, "final_layer_norm.forward"),
        ({"before": subclass}, "the class Doubling"),
        ({"before": lora, "after": hook}, "both a LoRA and a hook"),
    ],
)
def test_an_encoder_that_workers_cannot_reproduce_runs_in_comfyui_and_says_so(comfy, rigged, options, cause):
    rigged("cpu:2")
    result, calls, notices = run(comfy, "umt5", {"devices": "cpu:2"}, **options)
    assert (result["error"], calls) == (0, 0)
    assert len(notices) == 1 and notices[0].startswith("Text encoding runs unsplit") and cause in notices[0]
    with pytest.raises(PromptFailed, match=cause):
        run(comfy, "umt5", {"devices": "cpu:2", "fallback": "error"}, **options)


@pytest.mark.release
def test_images_reach_a_vision_encoder(comfy):
    error, effect_of_the_image, workers = comfy.call("stages.encoders:with_an_image")
    assert error <= 1e-4 < effect_of_the_image / 100 and workers == 3


@pytest.mark.release
def test_load_clip_with_an_embedding_and_a_pooled_output(comfy, rigged):
    comfy.call("stages.encoders:write_clip_l")
    rigged("cpu:2", copies=True)
    graph, calls = Graph(), comfy.pool("cpu:2")["calls"]
    clip = graph.CLIPLoader(clip_name="tiny-clip-l.safetensors", type="stable_diffusion")
    launched = graph.SplitreelLauncher(clip=clip, devices="cpu:2", weights="stream", fallback="error")[2]
    a, b = (graph.CLIPTextEncode(clip=each, text=f"{TEXT} embedding:tiny-style") for each in (launched, clip))
    result = graph.TestCall(function="stages.encoders:compare", arguments="{}", a=a, b=b)
    assert json.loads(comfy.run(graph.prompt)[result.id]["text"][0])["error"] <= 1e-4
    assert comfy.pool("cpu:2")["calls"] == calls + 1


@pytest.mark.parametrize(("texts", "stays"), [(2, True), (3, False)])
def test_the_transformer_makes_way_only_for_more_texts_than_are_worth_streaming(comfy, rigged, texts, stays):
    """The encoder has room to work and to stream, but not to stay."""
    held = comfy.call("stages.encoders:hold_transformer")
    rigged("cpu:2", copies=True, upload_rate=1e9, capacity=[each + 9 * 10**6 for each in held])
    graph, seed = Graph(), comfy.fresh_seed()
    clip = graph.SplitreelLauncher(clip=graph.make("stages.encoders:load", name="umt5"), devices="cpu:2")[2]
    graph.CLIPTextEncode(clip=clip, text="left unconnected")
    for number in range(texts):
        graph.keep(graph.CLIPTextEncode(clip=clip, text=f"{seed} {number}"), "text")
    comfy.run(graph.prompt)
    assert (comfy.call("stages.encoders:let_go_of_transformer") == held) == stays


@pytest.mark.parametrize(("is_loaded", "calls"), [(False, 1), (True, 0)])
def test_on_cards_a_text_has_stocks_bits_whichever_process_encodes_it(comfy, is_loaded, calls):
    assert comfy.call("stages.encoders:as_on_a_card", is_loaded=is_loaded) == [calls, True]


def test_a_lora_is_rounded_as_under_dynamic_vram(comfy):
    ours, classic = comfy.call("stages.encoders:under_dynamic_vram", name="umt5-fp8")
    assert ours <= 1e-4 < classic


def test_a_prompt_enhancer_writes_stocks_words(comfy, rigged):
    rigged("cpu:2")
    graph = Graph()
    clip = graph.make("stages.encoders:load", name="gemma")
    launched = graph.SplitreelLauncher(clip=clip, devices="cpu:2", fallback="error")[2]
    a, b = (graph.TextGenerate(clip=each, prompt=TEXT, max_length=6, sampling_mode="off") for each in (launched, clip))
    result = graph.TestCall(function="stages.encoders:equal", arguments="{}", a=a, b=b)
    compared = json.loads(comfy.run(graph.prompt)[result.id]["text"][0])
    assert compared["error"] == 0 and compared["entries"] > 0


def test_a_launcher_that_runs_again_does_not_encode_the_same_text_again(comfy, rigged):
    rigged("cpu:2")
    before = comfy.pool("cpu:2")["calls"]
    for layout, text in [("auto", "a fox"), ("ring", "a fox"), ("ulysses", "a hare")]:
        graph = Graph()
        clip = graph.make("stages.encoders:load", name="umt5")
        launched = graph.SplitreelLauncher(clip=clip, devices="cpu:2", layout=layout)[2]
        a, b = (graph.CLIPTextEncode(clip=each, text=text) for each in (launched, clip))
        result = graph.TestCall(function="stages.encoders:compare", arguments="{}", a=a, b=b)
        assert json.loads(comfy.run(graph.prompt)[result.id]["text"][0])["error"] <= 1e-4
    assert comfy.pool("cpu:2")["calls"] - before == 2


def test_a_new_text_takes_the_card_with_room_and_moves_none_of_the_transformer(comfy):
    """The first card has too little room for the encoder to work in."""
    facts = comfy.call("stages.encoders:between_samplings", spare=[3 * 10**6, 30 * 10**6])
    assert (facts["note"], facts["moved"]) == ("on worker 1, resident", [0, 0])
    (first, second) = facts["uploads"]
    assert first[0] == 0 < first[1] and second == [0, 0]


@pytest.mark.parametrize(
    "profile",
    [
        "2 x 4090, Windows",
        *(
            pytest.param(name, marks=pytest.mark.release)
            for name in ("2 x 3090", "2 x 4090, Linux", "4090 + 3090, Windows", "4090 + 3090, Linux")
        ),
    ],
)
@pytest.mark.release
def test_at_released_size_a_second_prompt_pushes_out_only_what_cannot_stay(comfy, profile):
    """The allocator raises if the encoder takes more than the card has."""
    facts = comfy.call("stages.released_text:second_prompt", profile=profile)
    print(facts)
    assert facts["shapes"] == [[1, 1024, 4096 + 2048]] * 2 and "on worker 0, streamed" in facts["note"]
    assert facts["misfit"] <= facts["pushed_out"] <= facts["misfit"] + 2 * facts["block"]
