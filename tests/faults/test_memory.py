"""Host memory and resident bytes, on a checkpoint of over 1 GB, in real ComfyUI."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.graphs import assert_next_prompt_is_right
from support.processes import shared_size, wait_until

pytestmark = pytest.mark.comfyui

NAME = "diffusion_models/large.safetensors"


@pytest.fixture(scope="module")
def checkpoint_bytes(comfy):
    comfy.call("faults.inside:write_large_model", name=NAME)
    yield (comfy.models / NAME).stat().st_size
    comfy.call("faults.inside:forget_large")
    (comfy.models / NAME).unlink()


def placement(count, weights):
    return {"devices": f"cpu:{count}", "layout": "ulysses", "weights": weights}


def emptied(comfy, count):
    """The workers' ids, once ComfyUI's own request to free memory has reached them."""
    comfy.post("/free", {"unload_models": True})
    wait_until(lambda: comfy.pool(f"cpu:{count}")["models"] == 0, 30, "/free reaches the workers")
    return [worker["pid"] for worker in comfy.pool(f"cpu:{count}")["workers"]]


def peak_growth(comfy, count, weights):
    """The most that the workers hold together during a call, beyond their size when empty; and their own account."""
    assert_next_prompt_is_right(comfy, placement(count, weights))
    pids = emptied(comfy, count)
    sizes = [shared_size(pids)]
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(comfy.call, "faults.inside:large_call", name=NAME, placement=placement(count, weights))
        while not call.done():
            sizes.append(shared_size(pids))
            time.sleep(0.05)
    sizes.append(shared_size(pids))
    emptied(comfy, count)
    return max(sizes) - sizes[0], call.result()


@pytest.mark.parametrize("weights", ["shard", "stream"])
def test_an_added_worker_costs_little_host_memory(comfy, checkpoint_bytes, weights):
    assert checkpoint_bytes >= 1e9
    (one, _), (two, _), (four, accounts) = (peak_growth(comfy, count, weights) for count in (1, 2, 4))
    print(f"{weights}: {[round(size / checkpoint_bytes, 2) for size in (one, two, four)]} checkpoints")
    assert one > 0.9 * checkpoint_bytes
    assert two - one < 0.2 * checkpoint_bytes and four - two < 2 * 0.2 * checkpoint_bytes
    for account in accounts:
        padding = 1.001  # each tensor in a shard starts on a multiple of 256 bytes
        assert account["held"] <= padding * account["blocks"] / 4 + 2 * account["block"] + account["outside"]


def test_five_rounds_of_loading_and_freeing_return_to_the_start(comfy, checkpoint_bytes):
    assert_next_prompt_is_right(comfy, placement(2, "shard"))
    pids = emptied(comfy, 2)
    start = shared_size(pids)
    for _ in range(5):
        comfy.call("faults.inside:large_call", name=NAME, placement=placement(2, "shard"))
        assert shared_size(pids) > start + 0.9 * checkpoint_bytes
        assert emptied(comfy, 2) == pids
    wait_until(lambda: shared_size(pids) < start + 0.05 * checkpoint_bytes, 10, "the memory comes back")
    assert_next_prompt_is_right(comfy, placement(2, "shard"))


def test_making_room_for_the_workers_spares_what_the_running_node_uses(comfy):
    assert comfy.call("faults.inside:make_room_while_sampling") == [["helper", "proxy"], "torch.bfloat16"]
