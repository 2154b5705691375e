"""Mixed jobs in real ComfyUI, with kills, cancels and changed files at random moments.

SPLITREEL_SOAK_JOBS=2000 gives the long version.
"""

import json
import os
import random
import time
from collections import Counter

import psutil
import pytest

from splitreel.parallel.weights.checkpoint import read_header
from support.comfy_server import PromptFailed
from support.graphs import LtxGraph
from support.ltx_files import FILES
from support.processes import alive, assert_gone

pytestmark = [pytest.mark.comfyui, pytest.mark.release]

JOBS = int(os.environ.get("SPLITREEL_SOAK_JOBS", 24))
NAMES = ["video", "2.3", "2.5"]
WEIGHTS = ["auto", "shard", "stream"]
CHANGING = "soak.safetensors"
ONE_IN = {"kill": 100, "change": 25, "cancel": 10}
MAY_FAIL_WITH = {"kill": "killed", "change": f"{CHANGING} has changed", "cancel": "interrupted"}


def job(comfy, name, weights, layout, strength, frames):
    """One prompt that makes a video with the launcher and without, and compares the two."""
    graph, seed = LtxGraph(name, connect=False), comfy.fresh_seed()
    if name == "video":
        graph.prompt["1"]["inputs"]["ckpt_name"] = CHANGING
    launcher = graph.SplitreelLauncher(
        model=graph.model, vae=graph.vae, devices="cpu:2", weights=weights, layout=layout
    )
    videos = []
    sides = [(graph.model, graph.vae), (launcher, launcher[1])]
    for graph.model, graph.vae in sides:
        graph.model = graph.lora(strength) if name == "2.5" and strength else graph.model
        videos.append(graph.decode(graph.sample(graph.empty(64, 64, frames), seed=seed)[0]))
    graph.TestCall(function="support.in_server:difference", arguments="{}", a=videos[0], b=videos[1])
    return comfy.queue(graph.prompt)


def outcome(comfy, prompt, kind="plain"):
    try:
        (result,) = comfy.wait(prompt, 120).values()
    except PromptFailed as failure:
        assert kind in MAY_FAIL_WITH and MAY_FAIL_WITH[kind] in str(failure), failure
        return "failed"
    assert json.loads(result["text"][0])["absolute"] <= 1e-4
    return "right, unsplit" if comfy.notices(prompt) else "right"


def change(file, dice):
    """Other values in one row of a weight, written in place or under another name first."""
    data, start = (
        bytearray(file.read_bytes()),
        read_header(file).tensors["model.diffusion_model.proj_out.weight"].offset,
    )
    data[start + 1024 : start + 1152] = bytes([dice.randrange(256), 0x3D]) * 64
    if dice.random() < 0.5:
        file.with_suffix(".new").write_bytes(data)
        file.with_suffix(".new").replace(file)
    else:
        with file.open("r+b") as opened:
            opened.write(data)


def reload(comfy):
    comfy.post("/free", {"free_memory": True})
    comfy.call("support.in_server:status", devices="cpu:2")  # ComfyUI frees its cache after a prompt at the latest


def level(comfy):
    """Memory and descriptors of the server and its two workers, after one job on each model."""
    reload(comfy)
    for name, weights in zip(NAMES, WEIGHTS, strict=True):
        assert outcome(comfy, job(comfy, name, weights, "ulysses", 1.0, 17)) == "right"
    comfy.post("/history", {"clear": True})
    pids = [comfy.process.pid, *(worker["pid"] for worker in comfy.pool("cpu:2")["workers"])]
    processes = [psutil.Process(pid) for pid in pids]
    return sum(p.memory_full_info().uss for p in processes), sum(p.num_fds() for p in processes)


@pytest.fixture
def file(comfy):
    path = comfy.models / "checkpoints" / CHANGING
    path.write_bytes((comfy.models / FILES["video"]).read_bytes())
    yield path
    path.unlink()


@pytest.mark.timeout(600 + 10 * JOBS)
def test_soak(comfy, file):
    dice, seen, workers = random.Random(5), Counter(), set()
    kinds = [kind for kind, one_in in ONE_IN.items() for _ in range(max(1, JOBS // one_in))]
    kinds += ["plain"] * (JOBS - len(kinds))
    dice.shuffle(kinds)
    warm, seconds, name, weights = level(comfy), 0.5, "2.5", "auto"
    for kind in kinds:
        if dice.random() < 0.1:
            name, weights = dice.choice(NAMES), dice.choice(WEIGHTS)
        name = "video" if kind == "change" else name
        settings = dice.choice(["ulysses", "ring", "batch"]), dice.choice([0, 0.5, 1]), dice.choice([1, 9, 17])
        start, prompt = time.monotonic(), job(comfy, name, weights, *settings)
        time.sleep(0 if kind == "plain" else dice.uniform(0, seconds))
        # A worker that is starting has no id yet, and to psutil `None` means this process.
        pids = [worker["pid"] for worker in comfy.pool("cpu:2")["workers"] if worker["pid"]]
        workers.update(pids)
        if kind == "kill" and pids:
            psutil.Process(dice.choice(pids)).kill()
            assert_gone(pids)
        elif kind == "change":
            change(file, dice)
        elif kind == "cancel":
            comfy.post("/interrupt")
        result = outcome(comfy, prompt, kind)
        seen[f"{kind}: {result}"] += 1
        if kind == "plain":
            seconds = min(time.monotonic() - start, 1.0)
        if result == "right, unsplit" and dice.random() < 0.5:  # as the notice says to
            reload(comfy)
        comfy.post("/history", {"delete": [prompt]})
    end = level(comfy)
    print(f"{JOBS} jobs: memory {warm[0] / 1e6:.0f} to {end[0] / 1e6:.0f} MB, descriptors {warm[1]} to {end[1]}")
    print(sorted(seen.items()))
    assert seen["plain: right"] > JOBS / 2
    assert end[0] <= 1.1 * warm[0] and end[1] <= 1.1 * warm[1]
    assert set(filter(alive, workers)) <= {worker["pid"] for worker in comfy.pool("cpu:2")["workers"]}
