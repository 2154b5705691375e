"""Mixed jobs with kills, cancels and LoRA changes, in real ComfyUI. SPLITREEL_SOAK_JOBS=200 gives the long version."""

import os
import random

import psutil
import pytest

from support.comfy_server import PromptFailed
from support.graphs import LtxGraph, error, start_sampling

pytestmark = pytest.mark.comfyui

JOBS = int(os.environ.get("SPLITREEL_SOAK_JOBS", 16))
NAMES = ["video", "2.3", "2.5"]
WEIGHTS = ["auto", "shard", "stream"]


def draw_launcher(dice):
    return {"devices": "cpu:2", "weights": dice.choice(WEIGHTS), "layout": dice.choice(["ulysses", "ring", "batch"])}


def check_job(comfy, name, launcher, strength, frames):
    seed = comfy.fresh_seed()
    for keep, inputs in [("stock", None), ("launched", launcher)]:
        graph = LtxGraph(name, inputs)
        graph.model = graph.lora(strength) if name == "2.5" and strength else graph.model
        video = graph.sample(graph.empty(64, 64, frames), seed=seed)[0]
        graph.keep(graph.VAEDecode(samples=video, vae=graph.vae), keep)
        comfy.run(graph.prompt, seconds=120)
    assert error(comfy, "launched", "stock") <= 1e-4, (name, launcher, strength, frames)


def level(comfy):
    """Memory and descriptors of the server and its two workers, after one job on each model."""
    for name, weights in zip(NAMES, WEIGHTS, strict=True):
        check_job(comfy, name, {"devices": "cpu:2", "weights": weights, "layout": "ulysses"}, 1.0, 17)
    pids = [comfy.process.pid, *(worker["pid"] for worker in comfy.pool("cpu:2")["workers"])]
    processes = [psutil.Process(pid) for pid in pids]
    return sum(p.memory_full_info().uss for p in processes), sum(p.num_fds() for p in processes)


@pytest.mark.timeout(600 + 10 * JOBS)
def test_soak(comfy):
    dice = random.Random(5)
    kinds = ["kill"] * max(1, JOBS // 20) + ["cancel"] * max(2, JOBS // 10)
    kinds += ["check"] * (JOBS - len(kinds))
    dice.shuffle(kinds)
    warm = level(comfy)
    for kind in kinds:
        if kind == "check":
            check_job(comfy, dice.choice(NAMES), draw_launcher(dice), dice.choice([0, 0.5, 1]), dice.choice([1, 9, 17]))
            continue
        prompt, pool = start_sampling(comfy, draw_launcher(dice), calls=dice.randint(2, 6))
        psutil.Process(dice.choice(pool["workers"])["pid"]).kill() if kind == "kill" else comfy.post("/interrupt")
        with pytest.raises(PromptFailed, match="killed" if kind == "kill" else "interrupted"):
            comfy.wait(prompt, 30)
    end = level(comfy)
    print(f"{JOBS} jobs: memory {warm[0] / 1e6:.0f} to {end[0] / 1e6:.0f} MB, descriptors {warm[1]} to {end[1]}")
    assert end[0] <= 1.1 * warm[0] and end[1] <= 1.1 * warm[1]
