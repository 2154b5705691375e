"""Workers and ComfyUI share its cards' memory."""

import json

import pytest

from support.comfy_server import ComfyServer
from support.graphs import error, text_to_latent
from support.processes import wait_until

pytestmark = pytest.mark.comfyui


def test_a_fault_in_our_part_of_comfyuis_memory_functions_leaves_its_own_work_alone(comfy):
    assert comfy.call("stock.comfy_memory:with_our_part_broken") == [0, False]


@pytest.mark.parametrize("is_dynamic", [True, False], ids=["dynamic VRAM", "Windows"])
def test_an_idle_text_encoder_leaves_before_the_workers_transformer(comfy, is_dynamic):
    assert comfy.call("stock.comfy_memory:shortage", is_dynamic=is_dynamic, wanted=5) == [5, 0]
    assert comfy.call("stock.comfy_memory:shortage", is_dynamic=is_dynamic, wanted=9) == [0, 0]


def test_workers_leave_free_what_comfyuis_flags_reserve(comfy):
    assert comfy.call("stock.comfy_memory:reserved_by_flags") == [[3 << 30] * 2, [5 << 30] * 2]


def test_a_free_that_comes_while_the_prompt_thread_is_not_waiting_is_not_lost(comfy):
    comfy.call("stock.comfy_memory:free_just_after_the_flags_are_read")
    wait_until(lambda: comfy.pool("cpu:2")["models"] == 0, 30, "/free reaches the workers")


@pytest.mark.release
def test_comfyui_is_untouched_until_workers_are_needed_and_a_seed_keeps_its_bits_over_a_restart(comfy, tmp_path):
    launcher, kept = {"devices": "cpu:2"}, []
    for name in ("first", "second"):
        with ComfyServer(tmp_path / name, comfy.flags, models_from=comfy.models) as server:
            file = server.base / "user/splitreel/speeds.json"
            if kept:
                file.parent.mkdir()
                file.write_text(kept[0][0])
            server.run(text_to_latent(None, "stock", size=(512, 384, 33)))
            assert server.call("stock.comfy_memory:wrapped") == [False] * 4
            server.run(text_to_latent(launcher, "launched", size=(512, 384, 33)))
            assert server.call("stock.comfy_memory:wrapped") == [True] * 4
            assert error(server, "launched", "stock") <= 1e-4 and json.loads(file.read_text())["version"] == 1
            bits = server.call("stock.comfy_memory:digest_of_kept", name="launched")
            kept.append((file.read_text(), server.pool("cpu:2")["notes"]["layout"], bits))
    assert kept[0] == kept[1]
