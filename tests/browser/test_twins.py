"""Every API twin, run to a saved video with tiny models. The set-up check runs in test_templates.py."""

import io
import json
import subprocess
import sys
import time
from urllib.parse import urlencode

import av
import pytest

from browser.templates import NAMES, SETUP_CHECK, nodes_of, shrunk, twin
from support.comfy_server import PACK
from support.processes import wait_until

pytestmark = pytest.mark.comfyui

# Width, height, frames, frame rate, and whether there is sound.
VIDEOS = {
    "LTX-2.3 text to video": (96, 64, 9, 25, True),
    "LTX-2.5 pipeline": (96, 64, 9, 24, True),
    "LTX-2.5 text to video": (96, 64, 9, 24, True),
    "LTX-2.5 two-stage image to video": (192, 128, 9, 24, True),
    "LTX-Video text to video": (96, 64, 9, 25, False),
    "MAGI-2 image to video with refiner": (128, 96, 17, 25, True),
    "MAGI-2 text to video": (96, 64, 9, 12.5, True),
    "MiniMax H3 text to video": (96, 64, 22, 24, True),
    "Wan 2.2 text to video": (96, 64, 9, 16, False),
}


def describe(content):
    with av.open(io.BytesIO(content)) as container:
        stream = container.streams.video[0]
        frames = [frame.to_ndarray() for frame in container.decode(stream)]
        assert frames[0].std() > 0
        return stream.width, stream.height, len(frames), stream.average_rate, bool(container.streams.audio)


def saved_video(server, prompt):
    (save,) = nodes_of(prompt, "SaveVideo")
    (file,) = server.run(prompt)[save]["images"]
    return describe(server.get(f"/view?{urlencode(file)}"))


@pytest.mark.parametrize("name", [name for name in NAMES if name != SETUP_CHECK])
@pytest.mark.release_except("two-stage", "H3", "Wan", "pipeline")
def test_a_twin_saves_a_video(server, name):
    if name.startswith("MiniMax H3"):
        server.call("stock.h3_templates:prepare", devices="cpu:2")
    start = time.time()
    assert saved_video(server, shrunk(twin(name), name, layout="ulysses")) == VIDEOS[name]
    pool = server.get("/splitreel/status")["pools"][0]
    assert pool["devices"] == "cpu:2" and pool["notes"]["layout"].startswith("ulysses=2")

    def all_have_worked():
        workers = server.get("/splitreel/status")["pools"][0]["workers"]
        return all(any(end > start for _, end, _ in worker["timeline"]) for worker in workers)

    wait_until(all_have_worked, 10, "each worker's next heartbeat tells of the job")


@pytest.mark.release
def test_a_twin_runs_on_one_device_with_its_launcher_as_shared(server):
    name = "LTX-2.5 text to video"
    assert saved_video(server, shrunk(twin(name), name, devices=None)) == VIDEOS[name]


def run_example(server, tmp_path, prompt, *options):
    (tmp_path / "prompt.json").write_text(json.dumps(prompt), encoding="utf-8-sig")
    command = [
        sys.executable,
        "-I",
        PACK / "docs/examples/run_workflow.py",
        "prompt.json",
        "--server",
        server.url,
        *options,
    ]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)


def test_the_headless_example_fetches_the_video(server, tmp_path):
    name = "LTX-Video text to video"
    prompt = shrunk(twin(name), name, devices="none of them")
    result = run_example(server, tmp_path, prompt, "--devices", "cpu:2")
    assert result.returncode == 0, result.stderr
    (video,) = tmp_path.glob("*.mp4")
    assert result.stdout == f"Saved {video.name}\n"
    assert describe(video.read_bytes()) == VIDEOS[name]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (twin("LTX-Video text to video"), [], "ltx-video-2b-v0.9.5.safetensors"),
        (twin(SETUP_CHECK), ["--devices", "all of them"], "is not understood"),
        ({"nodes": [], "links": []}, [], "Export (API)"),
    ],
    ids=["a missing model", "a failed run", "not the API format"],
)
def test_the_headless_example_says_what_went_wrong(server, tmp_path, prompt, options, message):
    result = run_example(server, tmp_path, prompt, *options)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
