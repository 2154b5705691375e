"""Host memory and resident bytes, on a checkpoint of over 1 GB, in real ComfyUI."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.graphs import assert_next_prompt_is_right
from support.processes import private_bytes, shared_size, wait_until

pytestmark = pytest.mark.comfyui

NAME = "diffusion_models/large.safetensors"


@pytest.fixture(scope="module")
def checkpoint_bytes(comfy):
    comfy.call("faults.inside:write_large_model", name=NAME)
    yield (comfy.models / NAME).stat().st_size
    comfy.call("faults.inside:forget_large")
    (comfy.models / NAME).unlink()


def parallel_config(count, weights):
    return {"devices": f"cpu:{count}", "layout": "ulysses", "weights": weights}


def emptied(comfy, count):
    """The workers' ids, once ComfyUI's own request to free memory has reached them."""
    comfy.post("/free", {"unload_models": True})
    wait_until(lambda: comfy.pool(f"cpu:{count}")["models"] == 0, 30, "/free reaches the workers")
    return [worker["pid"] for worker in comfy.pool(f"cpu:{count}")["workers"]]


def peak_growth(comfy, count, weights):
    """The most that the workers hold together during a call, beyond their size when empty.

    Also, for each worker, the weights that it claims to hold afterwards and the growth of its private memory.
    """
    assert_next_prompt_is_right(comfy, parallel_config(count, weights))
    pids = emptied(comfy, count)
    sizes, private = [shared_size(pids)], list(map(private_bytes, pids))
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(
            comfy.call, "faults.inside:large_call", name=NAME, parallel_config=parallel_config(count, weights)
        )
        while not call.done():
            sizes.append(shared_size(pids))
            time.sleep(0.05)
    sizes.append(shared_size(pids))
    grown = [private_bytes(pid) - before for pid, before in zip(pids, private, strict=True)]
    emptied(comfy, count)
    return max(sizes) - sizes[0], list(zip(call.result(), grown, strict=True))


@pytest.mark.release
@pytest.mark.parametrize("weights", ["shard", "stream"])
def test_an_added_worker_costs_little_host_memory(comfy, checkpoint_bytes, weights):
    assert checkpoint_bytes >= 1e9
    (one, _), (two, _), (four, accounts) = (peak_growth(comfy, count, weights) for count in (1, 2, 4))
    print(f"{weights}: {[round(size / checkpoint_bytes, 2) for size in (one, two, four)]} checkpoints")
    assert one > 0.9 * checkpoint_bytes
    assert two - one < 0.2 * checkpoint_bytes and four - two < 2 * 0.2 * checkpoint_bytes
    # What a worker says that it holds, against what the system says. Weights outside the blocks are views of the file.
    for held, private in accounts:
        assert abs(private - held) < 0.1 * checkpoint_bytes


@pytest.mark.release
def test_five_rounds_of_loading_and_freeing_return_to_the_start(comfy, checkpoint_bytes):
    assert_next_prompt_is_right(comfy, parallel_config(2, "shard"))
    pids = emptied(comfy, 2)
    start = shared_size(pids)
    for _ in range(5):
        comfy.call("faults.inside:large_call", name=NAME, parallel_config=parallel_config(2, "shard"))
        assert shared_size(pids) > start + 0.9 * checkpoint_bytes
        assert emptied(comfy, 2) == pids
    wait_until(lambda: shared_size(pids) < start + 0.05 * checkpoint_bytes, 10, "the memory comes back")
    assert_next_prompt_is_right(comfy, parallel_config(2, "shard"))


def test_making_room_for_the_workers_spares_what_the_running_node_uses(comfy):
    assert comfy.call("faults.inside:make_room_while_sampling") == [["helper", "proxy"], "torch.bfloat16"]


def test_idle_models_leave_before_the_workers_decide_what_fits(comfy):
    """The text connectors run first and load the model, but bring none of its blocks to the device."""
    (_, first_step, second_step), blocks = comfy.call("faults.inside:text_encoder_leaves")
    assert first_step - second_step >= 2 * blocks
