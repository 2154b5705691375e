"""The failure contract in the middle of sampling, in real ComfyUI. The limits are its deadlines, not speeds."""

import os
import time

import psutil
import pytest

from support.comfy_server import ComfyServer, PromptFailed
from support.graphs import assert_next_prompt_is_right, start_sampling, text_to_latent
from support.processes import assert_gone

pytestmark = pytest.mark.comfyui

TWO = {"devices": "cpu:2", "layout": "ulysses"}


def seconds_until_it_fails(comfy, prompt, message):
    start = time.monotonic()
    with pytest.raises(PromptFailed, match=message):
        comfy.wait(prompt, 60)
    print(f"{message}: {time.monotonic() - start:.2f} s")
    return time.monotonic() - start


def test_cancel_returns_at_once_and_keeps_the_weights(comfy):
    prompt, before = start_sampling(comfy, TWO, size=(1024, 768, 121))
    comfy.post("/interrupt")
    assert seconds_until_it_fails(comfy, prompt, "interrupted") < 2
    assert_next_prompt_is_right(comfy, TWO)
    after = comfy.pool("cpu:2")
    assert (after["starts"], after["loads"]) == (before["starts"], before["loads"])


def test_a_killed_worker_is_reported(comfy):
    prompt, pool = start_sampling(comfy, TWO)
    psutil.Process(pool["workers"][1]["pid"]).kill()
    assert seconds_until_it_fails(comfy, prompt, r"rank 1 \(cpu\): the worker was killed") < 10
    assert_gone([worker["pid"] for worker in pool["workers"]])
    assert_next_prompt_is_right(comfy, TWO)


@pytest.mark.release
def test_a_stopped_worker_is_reported_at_the_deadline(comfy):
    comfy.call("faults.inside:set_silence", devices="cpu:2", seconds=4)
    prompt, pool = start_sampling(comfy, TWO)
    psutil.Process(pool["workers"][0]["pid"]).suspend()
    assert seconds_until_it_fails(comfy, prompt, r"rank 0 \(cpu\): the worker has not answered for 4 s") < 4 + 2
    assert_gone([worker["pid"] for worker in pool["workers"]])
    assert_next_prompt_is_right(comfy, TWO)


@pytest.mark.parametrize("update", ["mixes_tokens", "new_signature", "ignores_override"])
@pytest.mark.release_except("mixes_tokens")
def test_an_update_that_changes_the_model_is_named_and_gives_no_video(comfy, update):
    comfy.call("faults.inside:update_workers", update=update)
    try:
        with pytest.raises(PromptFailed, match=r"interface has changed.*Update Splitreel"):
            comfy.run(text_to_latent(TWO, "never", seed=comfy.fresh_seed()))
    finally:
        comfy.call("faults.inside:update_workers", update=None)
    assert_next_prompt_is_right(comfy, TWO)


@pytest.mark.release
def test_a_killed_server_leaves_nothing_behind(comfy, tmp_path):
    with ComfyServer(tmp_path, environment={"SPLITREEL_TEST_FORK": "0"}, models_from=comfy.models, lent=()) as doomed:
        files = set(os.listdir("/dev/shm"))
        _, pool = start_sampling(doomed, TWO)
        psutil.Process(pool["workers"][1]["pid"]).suspend()  # not even a worker that cannot act may stay
        doomed.process.kill()
        start = time.monotonic()
        assert_gone([worker["pid"] for worker in pool["workers"]], seconds=10)
        print(f"gone: {time.monotonic() - start:.2f} s")
    left = [path for path in (tmp_path / "tmp").rglob("*") if not path.is_dir()]
    assert [path for path in left if "_remote_module" not in path.name] == []  # older torches write that on import
    assert set(os.listdir("/dev/shm")) <= files
    assert_next_prompt_is_right(comfy, TWO)
