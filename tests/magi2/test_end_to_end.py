"""From a prompt, with or without an image, to a refined MP4 with sound: in real ComfyUI and from the command line."""

import functools
import json
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image

from splitreel.cli.main import main
from splitreel.models.magi2.pipeline import Magi2Pipeline
from splitreel.models.pipeline import Settings
from splitreel.parallel.files import file_ref
from support.comfy_server import PromptFailed

TEXT = json.dumps({"global_layer": {"description": "A kite over a beach."}})
SAMPLE = {"seed": 7, "width": 48, "height": 32, "frames": 5, "steps": 2}
PICTURE = np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8)
with_and_without_an_image = pytest.mark.parametrize("image", [False, True], ids=["text-to-video", "image-to-video"])


@pytest.fixture(scope="module")
def expected(magi2_folder, workers):
    """The video by whether there is an image, through the stages that the other tests tie to the vectors."""
    pipeline = Magi2Pipeline(file_ref(magi2_folder)).on(workers(2))
    prompt = pipeline.encode(TEXT)

    @functools.cache
    def video(image):
        settings = Settings(**SAMPLE, image=torch.from_numpy(PICTURE) / 255 if image else None)
        return pipeline.decode(pipeline.refine(pipeline.sample(prompt, settings), Settings()))

    return video


def correlation(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]


def low_tones(sound):
    """Below 3 kHz. Random weights make a hiss, whose higher part AAC replaces with noise of its own."""
    return np.fft.irfft(np.fft.rfft(np.asarray(sound)[:, :15000])[:, 1:1000])


def assert_holds(path, video, another):
    """The codecs are lossy, so the file must be far more like `video` than like `another`."""
    with av.open(str(path)) as container:
        assert container.streams.video[0].average_rate == 25
        frames = np.stack([frame.to_ndarray(format="gray") for frame in container.decode(video=0)])
    with av.open(str(path)) as container:
        assert container.streams.audio[0].rate == 44100
        sound = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1)
    assert frames.shape == (9, 64, 96)
    assert len(sound) == 2 and sound.shape[1] / 44100 == pytest.approx(9 / 25, abs=0.07)
    ours, other = (correlation(frames, v.frames @ torch.tensor([0.299, 0.587, 0.114])) for v in (video, another))
    assert ours > 0.9 and ours > other + 0.05
    ours, other = (correlation(low_tones(sound), low_tones(v.audio)) for v in (video, another))
    assert ours > 0.9 and ours > other


@with_and_without_an_image
@pytest.mark.release
def test_the_command_line(magi2_folder, expected, tmp_path, capsys, image):
    arguments = ["generate", str(magi2_folder), TEXT, "--refine", "--devices", "cpu:2", "--layout", "ulysses", "--json"]
    arguments += [f"--{name}={value}" for name, value in {**SAMPLE, "output": tmp_path / "kite.mp4"}.items()]
    if image:
        Image.fromarray(PICTURE).save(tmp_path / "first.png")
        arguments += ["--image", str(tmp_path / "first.png")]
    assert main(arguments) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["family"], report["sound"]) == ("MAGI-2", True)
    assert_holds(tmp_path / "kite.mp4", expected(image), expected(not image))


@pytest.fixture(scope="module")
def server(comfy, magi2_folder):
    shutil.copytree(magi2_folder, comfy.models / "diffusers" / "sand-ai" / "tiny MAGI-2")
    Image.fromarray(PICTURE).save(comfy.base / "input" / "magi2.png")
    return comfy


def graph(image=False, **changes):
    pipeline, defaults = {"pipeline": ["launch", 0]}, {"width": 0, "height": 0, "steps": 0, "guidance": 0}
    sample = {**defaults, **SAMPLE, "frame_rate": 0, "audio_guidance": 0, **changes}
    nodes = {
        "load": ("SplitreelLoadPipeline", {"folder": "sand-ai/tiny MAGI-2"}),
        "launch": ("SplitreelLauncher", {"model": ["load", 0], "devices": "cpu:2", "layout": "ulysses"}),
        "encode": ("SplitreelEncodePrompt", {**pipeline, "text": TEXT, "negative": ""}),
        "sample": ("SplitreelSample", {**pipeline, "prompt": ["encode", 0], **sample}),
        "refine": ("SplitreelRefine", {**pipeline, "latents": ["sample", 0], **defaults}),
        "decode": ("SplitreelDecode", {**pipeline, "latents": ["refine", 0], "decoder": "auto"}),
        "video": ("CreateVideo", {"images": ["decode", 0], "audio": ["decode", 1], "fps": ["decode", 2]}),
        "save": ("SaveVideo", {"video": ["video", 0], "filename_prefix": "magi2", "format": "mp4", "codec": "auto"}),
    }
    if image:
        nodes["image"] = ("LoadImage", {"image": "magi2.png"})
        nodes["sample"][1]["image"] = ["image", 0]
    return {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()}


@pytest.mark.comfyui
@with_and_without_an_image
@pytest.mark.release_except("text-to")
def test_comfyui(server, expected, image):
    (saved,) = server.run(graph(image))["save"]["images"]
    assert_holds(server.output / saved["subfolder"] / saved["filename"], expected(image), expected(not image))


@pytest.mark.comfyui
def test_comfyui_shows_the_numbers_of_a_job_that_cannot_fit(server):
    with pytest.raises(PromptFailed, match=r"preview at 8192x8192 needs about \d+\.\d GB .* You can make the video"):
        server.run(graph(width=8192, height=8192, frames=297))
