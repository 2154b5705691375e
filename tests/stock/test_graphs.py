"""Whole graphs, posted over HTTP, against the same graph without the launcher."""

import json
import struct
from contextlib import closing

import av
import pytest
import websocket

from support.graphs import LtxGraph, error, text_to_latent

pytestmark = pytest.mark.comfyui


def on(count, **options):
    return {"devices": f"cpu:{count}", "layout": "ulysses", **options}


def image_to_video(graph):
    """With an ancestral sampler, which draws noise at every step."""
    start = graph.LTXVImgToVideoInplace(
        vae=graph.vae, image=graph.image(), latent=graph.empty(), strength=1.0, bypass=False
    )
    return graph.sample(start, sampler="euler_ancestral")


def two_stages(graph):
    video, audio = graph.sample(graph.empty(64, 64, 9), cfg=1.0)
    upscaler = graph.LatentUpscaleModelLoader(model_name="tiny-ltx-upscaler.safetensors")
    graph.model = graph.lora(0.6)
    larger = graph.LTXVLatentUpsampler(samples=video, upscale_model=upscaler, vae=graph.vae)
    return graph.sample(larger, audio, seed=1, cfg=1.0, start=0.8)


def guided(graph, frames=1, **options):
    inputs = {"positive": graph.positive, "negative": graph.negative, "vae": graph.vae, "frame_idx": 0}
    guide = graph.LTXVAddGuide(**inputs, latent=graph.empty(128, 64), image=graph.image(frames), **options)
    graph.positive, graph.negative = guide[0], guide[1]
    video, audio = graph.sample(guide[2])
    return graph.LTXVCropGuides(positive=graph.positive, negative=graph.negative, latent=video)[2], audio


def ic_lora(graph):
    graph.model = graph.lora()
    return guided(graph, 9, strength=1.0, iclora_parameters=graph.GetICLoRAParameters(iclora_model=graph.model))


def inpainting(graph):
    mask = graph.ImageToMask(image=graph.image(), channel="red")
    return graph.sample(
        graph.SetLatentNoiseMask(samples=graph.VAEEncode(pixels=graph.image(17), vae=graph.vae), mask=mask)
    )


def every_guidance(graph):
    span = {"start_percent": 0.0, "end_percent": 1.0}
    graph.model = graph.LTXVSpatioTemporalGuidance(model=graph.model, scale=1.0, blocks="1", **span)
    graph.model = graph.LTXVModalityGuidance(model=graph.model, modality_scale=2.0, **span)
    return graph.sample(graph.empty())


def easy_cache(graph):
    options = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
    graph.model = graph.EasyCache(model=graph.model, **options)
    return graph.sample(graph.empty(), steps=8)


def assert_same_video(comfy, name, build, launchers, before=None):
    for launcher in (None, *launchers):
        graph = LtxGraph(name, launcher, before)
        graph.frames = 17
        graph.save(*build(graph), str(launcher))
        comfy.run(graph.prompt)
    for launcher in launchers:
        for part in ("", " sound")[: 1 + (name != "video")]:
            assert error(comfy, f"{launcher}{part}", f"None{part}") <= 1e-4, launcher


@pytest.mark.parametrize("name", ["video", "2.0", "2.3", "2.5"])
@pytest.mark.release_except("video", "2.5")
def test_every_family_gives_stocks_video_on_1_to_4_workers(comfy, name):
    assert_same_video(comfy, name, image_to_video, [on(count) for count in (1, 2, 3, 4)])


@pytest.mark.parametrize("build", [two_stages, ic_lora, inpainting, every_guidance], ids=lambda build: build.__name__)
@pytest.mark.release_except("two_stages")
def test_larger_graphs_give_stocks_video(comfy, build):
    assert_same_video(comfy, "2.5", build, [on(3)])


def test_a_weak_guide_and_a_lora_before_the_launcher_give_stocks_video(comfy):
    assert_same_video(comfy, "2.5", lambda graph: guided(graph, strength=0.6), [on(2, layout="ring")], LtxGraph.lora)


def test_easycache_skips_the_same_steps_as_in_stock(comfy):
    calls = comfy.pool("cpu:2")["calls"]
    assert_same_video(comfy, "2.3", easy_cache, [on(2)])
    assert 0 < comfy.pool("cpu:2")["calls"] - calls < 8


def test_only_devices_is_needed_to_save_a_video_with_sound(comfy):
    graph = LtxGraph("2.3", {"devices": " CPU: 2, "})
    saver = graph.save(*graph.sample(graph.empty()), "saved")
    (file,) = comfy.run(graph.prompt)[saver.id]["images"]
    with av.open(comfy.output / file["subfolder"] / file["filename"]) as movie:
        assert [(frame.width, frame.height) for frame in movie.decode(video=0)] == [(96, 64)] * 17
        assert movie.streams.audio[0].duration > 0
    assert len(comfy.pool("cpu:2")["workers"]) == 2


def test_a_repeated_prompt_restarts_nothing_and_reloads_nothing(comfy):
    comfy.run(text_to_latent(on(2), "first", seed=comfy.fresh_seed()))
    before = comfy.pool("cpu:2")
    # Other text for the same devices makes the launcher itself run again.
    for launcher in (on(2), on(2, devices="CPU:2")):
        comfy.run(text_to_latent(launcher, "again", seed=comfy.fresh_seed()))
    after = comfy.pool("cpu:2")
    assert after["calls"] > before["calls"]
    assert (after["starts"], after["loads"]) == (before["starts"], before["loads"])


def test_progress_and_previews_reach_the_client(comfy):
    address = f"ws://127.0.0.1:{comfy.port}/ws?clientId={comfy.client_id}"
    prompt = text_to_latent(on(2), "previewed", "video", seed=comfy.fresh_seed(), steps=3)
    steps, previews = [], 0
    with closing(websocket.create_connection(address, timeout=120, http_no_proxy=["127.0.0.1"])) as events:
        comfy.post(
            "/prompt", {"prompt": prompt, "client_id": comfy.client_id, "extra_data": {"preview_method": "latent2rgb"}}
        )
        while True:
            message = events.recv()
            if isinstance(message, bytes):
                previews += struct.unpack("!I", message[:4]) == (1,)
            elif (event := json.loads(message))["type"] == "progress":
                steps.append(event["data"]["value"])
            elif event["type"] in ("execution_success", "execution_error"):
                break
    assert steps == [1, 2, 3] and previews >= 1


def test_two_launchers_and_two_models_share_a_graph(comfy):
    prompt = {}
    for prefix, name, launcher in [("a", "2.0", on(2)), ("b", "2.5", on(2)), ("c", "2.5", on(3))]:
        comfy.run(text_to_latent(None, f"stock {prefix}", name, seed=77))
        for id, node in text_to_latent(launcher, prefix, name, seed=77).items():
            links = {key: [prefix + v[0], v[1]] for key, v in node["inputs"].items() if isinstance(v, list)}
            prompt[prefix + id] = {**node, "inputs": node["inputs"] | links}
    comfy.run(prompt)
    assert max(error(comfy, prefix, f"stock {prefix}") for prefix in "abc") <= 1e-4
