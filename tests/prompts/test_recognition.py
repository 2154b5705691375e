"""A model is known by what it is, whatever its file is called."""

import json
import re
import shutil

import pytest

from splitreel.cli.main import main
from splitreel.prompts import signs
from splitreel.prompts.clues import Clues
from splitreel.prompts.findings import check
from splitreel.prompts.rewiring import rewire
from support.comfy_server import PACK
from support.graphs import Graph
from support.ltx_files import FILES
from support.wan_graphs import wan_file


def video(model="mine.safetensors", vae="colours.safetensors", text_type=None):
    """As ComfyUI's text_to_video_wan, which has no node of the family's own."""
    graph = Graph()
    loader = graph.UNETLoader(unet_name=model)
    clip = {"clip": graph.CLIPLoader(clip_name="text.safetensors", type=text_type)} if text_type else {}
    text, latent = graph.CLIPTextEncode(text="", **clip), graph.EmptyHunyuanLatentVideo()
    sampled = graph.KSampler(model=graph.ModelSamplingSD3(model=loader), positive=text, latent_image=latent, seed=0)
    graph.VAEDecode(samples=sampled, vae=graph.VAELoader(vae_name=vae))
    return graph.prompt


def launched(prompt, clues=None):
    return {splice.socket for splice in rewire(prompt, clues=clues).splices if splice.socket != "clip"}


@pytest.mark.parametrize(
    ("options", "is_known"),
    [
        ({"text_type": "wan"}, True),
        ({"text_type": "wan", "model": "flux_style_t2v.safetensors"}, True),
        ({"text_type": "ltxv"}, True),
        ({"vae": "wan_2.1_vae.safetensors"}, True),
        ({"vae": "minimax_h3_video_vae.safetensors", "text_type": "minimax"}, True),
        ({"vae": "wan_2.1_vae.safetensors", "text_type": "qwen_image"}, False),
        ({"model": "minimax_music3_dit.safetensors", "text_type": "minimax"}, False),
        ({}, False),
    ],
    ids=str,
)
def test_without_its_file_a_model_is_known_by_its_text_encoder_or_its_vae(options, is_known):
    assert launched(video(**options)) == ({"model", "vae"} if is_known else set())


@pytest.mark.comfyui
def test_a_file_that_is_at_hand_decides(comfy, tmp_path):
    comfy.call("stock.wan_calls:write_files")
    clues = Clues(lambda name: [tmp_path / name])

    def copy(source, name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(comfy.models / source, tmp_path / name)

    models = [FILES["2.5"], FILES["video"], f"diffusion_models/{wan_file('t2v')}"]
    vaes = [FILES["2.5-video-vae"], FILES["2.3"], f"vae/{wan_file('2.2')}"]
    for number, (model, vae) in enumerate(zip(models, vaes, strict=True)):
        copy(model, f"diffusion_models/sub/flux{number}.safetensors")
        copy(vae, f"vae/audio{number}.safetensors")
        assert launched(video(f"sub\\flux{number}.safetensors", f"audio{number}.safetensors"), clues) == {
            "model",
            "vae",
        }
    copy(FILES["2.5-audio-vae"], "vae/ltx.safetensors")
    assert launched(video("sub/flux0.safetensors", "ltx.safetensors"), clues) == {"model"}
    copy(FILES["upscaler"], "diffusion_models/wan2.2.safetensors")
    assert launched(video("wan2.2.safetensors", text_type="wan"), clues) == set()
    copy(FILES["2.5"], "outside.safetensors")
    for name in ("../outside.safetensors", str(tmp_path / "outside.safetensors")):
        assert launched(video(name), clues) == set()

    (tmp_path / "prompt.json").write_text(json.dumps(video("sub/flux2.safetensors")))
    assert [main(["check", str(tmp_path / "prompt.json"), *more]) for more in ([], ["--models", str(tmp_path)])] == [
        0,
        1,
    ]


def test_convert_can_be_told_the_loader(tmp_path, capsys):
    file = tmp_path / "prompt.json"
    file.write_text(json.dumps(video()))
    assert main(["convert", str(file)]) == 0 and "--loader" in capsys.readouterr().err
    assert main(["convert", str(file), "--loader", "2"]) == 2 and "Use 1." in capsys.readouterr().err
    assert main(["convert", str(file), "--loader", "1"]) == 0
    (launcher,) = [node for node in json.loads(capsys.readouterr().out).values() if "devices" in node["inputs"]]
    assert (launcher["inputs"]["model"], launcher["inputs"]["vae"]) == (["1", 0], ["6", 0])


def test_a_new_family_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "toy").mkdir()
    toy = {"name": "Toy", "text_encoder_types": ["toy"], "unsplit_nodes": {"ModelSamplingSD3": "it is a toy"}}
    (tmp_path / "toy/signs.json").write_text(json.dumps(toy))
    monkeypatch.setattr(signs, "FAMILIES_FOLDER", tmp_path)
    signs.families.cache_clear()
    try:
        prompt = video(text_type="toy")
        assert launched(prompt) == {"model", "vae"} and "because it is a toy" in check(prompt)[-1].text
    finally:
        signs.families.cache_clear()


def test_no_code_that_reads_prompts_or_draws_the_page_names_a_family():
    for path in [*PACK.glob("prompts/*.py"), *PACK.glob("web/*.js")]:
        assert not re.search(r"ltx|\bwan(?!t)|\bh3\b", path.read_text(encoding="utf-8").replace('"h3"', ""), re.I), path
