"""The pipeline nodes in real ComfyUI, over HTTP."""

import json
import shutil

import PIL.Image
import pytest
import torch
from safetensors.torch import load_file

from splitreel.models.pipeline import Lora, Settings
from splitreel.models.pipeline_folders import open_pipeline
from splitreel.parallel.files import file_ref
from support.comfy_server import PromptFailed
from support.ltx_folders import read_mp4

pytestmark = pytest.mark.comfyui

FOLDER, TEXT = "tests/LTX 2.5", "A fox barks."
NODES = ["LoadPipeline", "EncodePrompt", "Sample", "Refine", "Decode", "SetupCheck"]


@pytest.fixture(scope="module")
def server(comfy, ltx_folder, lora_file):
    shutil.copytree(ltx_folder("ltx-2.5"), comfy.models / "diffusers" / FOLDER)
    (comfy.models / "loras").mkdir(exist_ok=True)
    shutil.copy(lora_file, comfy.models / "loras" / "pipeline style.safetensors")
    PIL.Image.new("RGB", (80, 60), (255, 0, 51)).save(comfy.base / "input" / "first frame.png")
    return comfy


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def look(function, a, b=None, **arguments):
    linked = {"a": a} | ({"b": b} if b else {})
    return node("TestCall", function=f"pipelines.in_server:{function}", arguments=json.dumps(arguments), **linked)


def graph(folder=FOLDER, **sampling):
    pipeline = {"pipeline": ["launcher", 0]}
    numbers = {"width": 96, "height": 96, "frames": 17, "frame_rate": 0, "steps": 2, "guidance": 0, "audio_guidance": 0}
    return {
        "load": node("SplitreelLoadPipeline", folder=folder),
        "launcher": node("SplitreelLauncher", model=["load", 0], devices="cpu:2", layout="ulysses"),
        "encode": node("SplitreelEncodePrompt", **pipeline, text=TEXT, negative=""),
        "sample": node("SplitreelSample", **pipeline, prompt=["encode", 0], **{"seed": 5} | numbers | sampling),
        "decode": node("SplitreelDecode", **pipeline, latents=["sample", 0], decoder="conv"),
        "video": node("CreateVideo", images=["decode", 0], audio=["decode", 1], fps=["decode", 2]),
        "save": node("SaveVideo", video=["video", 0], filename_prefix="pipeline", format="mp4", codec="h264"),
    }


def saved(server, outputs):
    (file,) = outputs["save"]["images"]
    return server.output / file["subfolder"] / file["filename"]


def test_a_graph_saves_a_video_with_sound_and_holds_no_weights(server):
    prompt = graph() | {"weights": look("bytes_of_weights", ["launcher", 0], ["decode", 0])}
    prompt["decode"]["inputs"]["decoder"] = "auto"
    outputs = server.run(prompt)
    picture, (seconds, loudest) = read_mp4(saved(server, outputs))
    assert picture == (96, 96, 17, 24)
    assert seconds == pytest.approx(17 / 24, abs=0.08) and loudest > 0.01
    assert json.loads(outputs["weights"]["text"][0]) == {"parameters": 0, "mapped": []}


def test_a_new_seed_does_not_encode_the_prompt_again(server):
    counts = {"counts": look("counts", ["decode", 0])}
    before = json.loads(server.run(graph() | counts)["counts"]["text"][0])
    prompt_id = server.queue(graph(seed=6) | counts)
    after = json.loads(server.wait(prompt_id)["counts"]["text"][0])
    messages = dict(server.get(f"/history/{prompt_id}")[prompt_id]["status"]["messages"])
    assert set(messages["execution_cached"]["nodes"]) == {"load", "launcher", "encode"}
    assert after["loads"] == before["loads"]
    assert after["calls"] - before["calls"] == 4  # two steps, the picture and the sound


def test_an_image_a_lora_and_a_second_stage_reach_the_model(server, ltx_folder, workers, lora_file, tmp_path):
    prompt = graph(image=["image", 0], lora="pipeline style.safetensors", lora_strength=0.5, frames=9, frame_rate=12.5)
    numbers = {"width": 0, "height": 0, "steps": 1, "guidance": 0}
    prompt["image"] = node("LoadImage", image="first frame.png")
    prompt["refine"] = node("SplitreelRefine", pipeline=["launcher", 0], latents=["sample", 0], **numbers)
    prompt["decode"]["inputs"]["latents"] = ["refine", 0]
    prompt["keep"] = look("save", ["decode", 0], ["decode", 1], path=str(tmp_path / "got.safetensors"))
    assert read_mp4(saved(server, server.run(prompt)))[0] == (192, 192, 9, 12.5)

    pipeline = open_pipeline(file_ref(ltx_folder("ltx-2.5"))).on(workers(1))
    image, loras = torch.tensor([1, 0, 0.2]).expand(60, 80, 3), (Lora(file_ref(lora_file), 0.5),)
    latents = pipeline.sample(pipeline.encode(TEXT), Settings(5, 96, 96, 9, 12.5, 2, image=image, loras=loras))
    expected = pipeline.decode(pipeline.refine(latents, Settings(steps=1)), "conv")
    got = load_file(tmp_path / "got.safetensors")
    torch.testing.assert_close(got, {"frames": expected.frames, "sound": expected.audio[None]}, atol=1e-4, rtol=0)


def test_a_bad_size_names_the_nearest_ones(server):
    with pytest.raises(PromptFailed, match="Use 96 or 128"):
        server.run(graph(width=112))


def test_only_listed_files_open_even_over_a_link(server, ltx_folder, lora_file):
    def linked(path):
        return {"text": node("TestMake", function="pipelines.in_server:same", arguments=json.dumps({"a": str(path)}))}

    with pytest.raises(PromptFailed, match="is not a pipeline in ComfyUI's models/diffusers folder"):
        server.run(graph(folder=["text", 0]) | linked(ltx_folder("ltx-2.5")))
    with pytest.raises(PromptFailed, match="is not in ComfyUI's models/loras folder"):
        server.run(graph(lora=["text", 0]) | linked(lora_file))


def test_a_folder_that_is_damaged_later_is_opened_again(server):
    folder = shutil.copytree(server.models / "diffusers" / FOLDER, server.models / "diffusers" / "tests" / "damaged")
    prompt = {"load": graph("tests/damaged")["load"], "look": look("family", ["load", 0])}
    assert server.run(prompt)["look"]["text"] == ['"LTX-2.5"']
    (folder / "vae" / "diffusion_pytorch_model.safetensors").write_bytes(b"\0" * 100)
    with pytest.raises(PromptFailed, match=r"diffusion_pytorch_model\.safetensors is cut off"):
        server.run(prompt)
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", NODES)
def test_every_node_explains_itself(server, name):
    (info,) = server.get(f"/object_info/Splitreel{name}").values()
    inputs = info["input"]["required"] | info["input"].get("optional", {})
    assert info["description"] and info["search_aliases"] and all(info["output_tooltips"])
    assert all(options["tooltip"] for _, options in inputs.values())
