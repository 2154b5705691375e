"""The stages that stay in ComfyUI's process: the latent upscaler and the audio decode."""

import json

import pytest

from support.graphs import LtxGraph, error
from support.ltx_files import file_name

pytestmark = pytest.mark.comfyui


@pytest.mark.release
def test_the_sound_is_decoded_once_during_the_videos_decode_and_is_stocks(comfy):
    for order in (1, -1):  # ComfyUI would take the nodes in the order in which the output names them
        seed = comfy.fresh_seed()
        for name, launcher in (("stock", None), ("launched", {"devices": "cpu:2"})):
            graph = LtxGraph("2.5", launcher, connect=False)
            graph.audio_vae = graph.make("stages.small_models:watch_sound", graph.audio_vae)
            video, audio = graph.sample(graph.empty(), seed=seed, steps=1, cfg=1.0)
            sound = graph.LTXVAudioVAEDecode(samples=audio, audio_vae=graph.audio_vae)
            links = [("a", sound), ("b", graph.decode(video))][::order]
            graph.TestCall(
                function="stages.small_models:keep_both", arguments=json.dumps({"name": name}), **dict(links)
            )
            comfy.run(graph.prompt)
        assert comfy.call("stages.small_models:sound_decodes") == ["LTXVAudioVAEDecode", "VAEDecode"]
        assert error(comfy, "launched", "stock") <= 1e-4


@pytest.mark.parametrize(
    ("model", "free", "needs", "sees_workers", "asked", "is_loaded"),
    [
        ("upscaler", 1400, 1350, True, [], False),
        ("upscaler", 1400, 1350, False, [], False),
        ("upscaler", 4000, 1350, True, [], True),
        ("upscaler", 900, 1350, True, [1350], False),
        ("audio", 1800, 700, True, [], True),  # ComfyUI never streams this one
        ("audio", 1500, 700, True, [1700], True),
    ],
)
def test_workers_give_up_only_what_a_small_model_cannot_do_without(
    comfy, model, free, needs, sees_workers, asked, is_loaded
):
    graph = LtxGraph("2.5")
    loaded = graph.audio_vae if model == "audio" else graph.LatentUpscaleModelLoader(model_name=file_name("upscaler"))
    arguments = json.dumps({"free": free, "needs": needs, "sees_workers": sees_workers})
    node = graph.TestCall(function="stages.small_models:load_beside_workers", arguments=arguments, a=loaded)
    assert json.loads(comfy.run(graph.prompt)[node.id]["text"][0]) == [asked, is_loaded]
