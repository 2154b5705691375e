"""Pipelines, and the failure contract, on two hosts with different model folders."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from multihost.network import Torchrun, write_clusters

from splitreel.models.pipeline import Settings
from splitreel.models.pipeline_folders import open_pipeline
from splitreel.parallel.files import file_ref
from splitreel.workers.caller import executors
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.errors import WorkerError
from splitreel.workers.caller.model_handle import ModelHandle
from support.magi2_tiny import write_magi2
from support.processes import wait_until
from support.tiny_pipelines import save_pipeline

pytestmark = pytest.mark.multihost

STAGES = {
    "ltx": (Settings(width=96, height=96, frames=17, steps=2), None),
    "magi2": (Settings(width=64, height=32, frames=5, steps=2), Settings(width=96, height=48, steps=1)),
}
SILENCE = 5


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    base = tmp_path_factory.mktemp("hosts")
    save_pipeline(base / "main/ltx", "ltx-2.5")
    write_magi2(base / "main/magi2")
    shutil.copytree(base / "main", base / "attic's models/diffusers")
    return base


@pytest.fixture(scope="module")
def attic(further_host, folders):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPLITREEL_CLUSTERS", str(folders / "clusters.json"))
        patch.setenv("SPLITREEL_SILENCE_SECONDS", str(SILENCE))
        write_clusters(folders / "clusters.json")
        host = Torchrun(further_host, folders, "--models", folders / "attic's models").start()
        yield host
        for executor in executors.all_executors():
            if executor.device_set.cluster:
                executor.stop()
        host.kill()


def video(folders, name, parallel_config):
    pipeline, (sampling, refining) = open_pipeline(file_ref(folders / "main" / name, f"diffusers/{name}")), STAGES[name]
    pipeline = pipeline.on(parallel_config)
    latents = pipeline.sample(pipeline.encode("a kite"), sampling)
    latents = pipeline.refine(latents, refining) if refining else latents
    result = pipeline.decode(latents)
    return result.frames, latents.video, result.audio


def assert_same_video(expected, folders, name, cluster, layout):
    parallel_config = ParallelConfig(f"cluster:{cluster}", layout=layout)
    frames, *rest = video(folders, name, parallel_config)
    torch.testing.assert_close(rest, list(expected[name][1:]), atol=1e-4, rtol=0)
    # MAGI-2's frames are rounded to 8 bits.
    torch.testing.assert_close(frames, expected[name][0], atol=1e-4 + (name == "magi2") / 255, rtol=0)
    status = executors.executor_for(parallel_config.device_set()).status()
    assert [worker["host"] for worker in status["workers"]] == ["main"] * int(cluster[0]) + ["attic"] * 2


@pytest.fixture(scope="module")
def expected(workers, folders):
    return {name: video(folders, name, workers(1)) for name in STAGES}


def probe():
    return ModelHandle(ParallelConfig("cluster:1+2"), "tests.core.runners:Probe", {})


def assert_next_job_is_right():
    value = torch.randn(3)
    torch.testing.assert_close(probe().call("total", {"value": value}), [3 * value + 3] * 3)


@pytest.mark.parametrize("layout", ["hybrid", "batch"])
@pytest.mark.parametrize("name", STAGES)
@pytest.mark.release
def test_two_and_two_workers_give_the_video_of_one(expected, attic, folders, name, layout):
    assert_same_video(expected, folders, name, "2+2", layout)


@pytest.mark.release
def test_a_mismatched_checkpoint_names_the_host_and_the_file(expected, attic, folders):
    file = next((folders / "attic's models/diffusers/ltx/transformer").glob("*.safetensors"))
    right = file.read_bytes()
    executors.release_models()  # a file that is mapped must not change
    file.unlink()
    file.write_bytes(right[:-4] + b"1234")
    with pytest.raises(WorkerError, match=rf"on the host attic.*{file.name} differs from the main host's"):
        video(folders, "ltx", ParallelConfig("cluster:1+2", layout="ring"))
    file.unlink()
    file.write_bytes(right)
    assert_same_video(expected, folders, "ltx", "1+2", "ulysses")


@pytest.mark.parametrize("name", STAGES)
@pytest.mark.release
def test_one_and_two_workers_give_the_video_of_one(expected, attic, folders, name):
    assert_same_video(expected, folders, name, "1+2", "ring")


def fail_during_a_job(fault, message):
    with closing(probe().stream("total", {"value": torch.ones(3), "rounds": 10**4, "pause": 0.01})) as ctx:
        next(ctx)
        fault()
        with pytest.raises(WorkerError, match=message):
            list(ctx)


@pytest.mark.release
def test_a_cut_link_fails_the_job_and_the_pool_forms_again(further_host, attic):
    try:
        fail_during_a_job(
            lambda: further_host.ip("link set cable down"),
            rf"on the host attic\): the worker has not answered for {SILENCE} s. Check that host and the network",
        )
        wait_until(lambda: "cannot reach" in attic.log.read_text(), 60, "the further host notices too")
    finally:
        further_host.ip("link set cable up")
    assert_next_job_is_right()


@pytest.mark.release
def test_a_killed_host_fails_the_job_then_is_absent_then_returns(attic, monkeypatch):
    fail_during_a_job(attic.kill, r"on the host attic\): the connection to its host was lost")
    with monkeypatch.context() as patch:
        patch.setenv("SPLITREEL_HOSTS_SECONDS", "1")
        with pytest.raises(WorkerError, match=r"2 worker\(s\) of the host attic did not join within 1 s.*torchrun"):
            assert_next_job_is_right()
    attic.start()
    assert_next_job_is_right()


@pytest.mark.release
def test_doctor_shows_each_host_and_its_link(attic, folders):
    probe().executor.stop()
    command = [sys.executable, "-m", "splitreel", "doctor", "--devices", "cluster:1+2"]
    ran = subprocess.run(command, cwd=folders, env=os.environ, capture_output=True, text=True, timeout=180)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert re.search(r"Host +attic: 2 worker\(s\), [\d.]+ [MG]B/s from each to the main host", ran.stdout)
