"""LTX-2.5 at its released size, on the cards that people own."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitreel.benchmarks.machines import MACHINES
from support.graphs import assert_next_prompt_is_right
from support.processes import peak_private_bytes

pytestmark = pytest.mark.comfyui

# One 4096 x 4096 layer in int8 with its scales, and a rank-8 LoRA for it; the model has 48 of each.
LAYER, FACTORS, BLOCKS = 4096 * (4096 + 4), 2 * 4096 * 8 * 2, 48
LAYOUTS = ["", "ulysses=2", "ulysses=8 chunks=4", "ring=2", "ring=2 relay", "ring=8 relay", "ring=2 ulysses=4"]
UNEVEN = [
    "ulysses=2 shares=70:30",
    "ulysses=2 chunks=4 shares=13:87",
    "ring=2 shares=30:70",
    "ring=2 relay shares=70:30",
]


@pytest.mark.parametrize("profile", MACHINES)
@pytest.mark.release
def test_the_usual_job_fits_and_moves_only_what_does_not(comfy, profile):
    """The allocator raises if the job does not fit."""
    reports = comfy.call("stock.released:usual_job", profile=profile)
    assert len(reports) >= 2
    for report in reports:
        assert report["activations"] <= report["estimate"] <= 1.25 * report["activations"]
        assert report["misfit"] <= report["moved"] <= report["misfit"] + 2 * report["block"]


@pytest.mark.release
def test_the_job_still_fits_where_int8_has_no_fused_kernel(comfy):
    first, second = comfy.call("stock.released:without_fused_kernels", profile="2 x 3060")
    assert 0 < first < second < 14e9  # of 18.6 GB in the blocks


@pytest.mark.parametrize("kind", ["text", "image", "inpaint"])
@pytest.mark.parametrize("family", ["video", "2.5"])
@pytest.mark.release_except("2.5-text")
def test_the_estimate_of_activations_is_never_below_their_peak_nor_a_quarter_above(comfy, family, kind):
    for layout, batch in [*((layout, 1) for layout in LAYOUTS), ("", 2), ("batch=2", 2)]:
        peak, estimate = comfy.call(
            "stock.activations:count", family=family, size="720p", kind=kind, batch=batch, layout=layout
        )
        assert peak <= estimate <= 1.25 * peak, layout


@pytest.mark.parametrize("layout", UNEVEN)
@pytest.mark.release
def test_the_estimate_holds_for_a_large_and_a_small_share(comfy, layout):
    peak, estimate = comfy.call(
        "stock.activations:count", family="2.5", size="720p", kind="text", batch=1, layout=layout
    )
    assert peak <= estimate


@pytest.mark.release
def test_a_lora_change_and_a_shortage_move_only_their_own_bytes(comfy):
    report = comfy.call("stock.released:changes")
    assert report["first"][0] == BLOCKS * FACTORS and report["first"][1] > 19e9
    assert report["added"] == [2 * BLOCKS * FACTORS, 2 * BLOCKS * (LAYER + FACTORS)]
    assert report["stronger"] == [0, 2 * BLOCKS * (LAYER + FACTORS)]
    assert report["removed"] == [0, 2 * BLOCKS * LAYER]
    assert report["dtypes"] == ["torch.int8"]
    assert 2e9 <= report["freed"] < 2.07e9  # the largest weight has 67 MB
    assert report["after the shortage"] == [0, report["freed"]]


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")
@pytest.mark.release
def test_a_42_gb_file_makes_a_split_step_in_under_6_gb_of_private_memory(comfy):
    name = "diffusion_models/sparse.safetensors"
    comfy.post("/splitreel/stop")  # other tests' pools would count too
    assert_next_prompt_is_right(comfy, {"devices": "cpu:2", "layout": "ulysses"})
    try:
        assert comfy.call("stock.released:write_sparse", name=name) > 42e9
        with ThreadPoolExecutor(1) as thread:
            step = thread.submit(comfy.call, "stock.released:sparse_step", name=name)
            private = peak_private_bytes(lambda: [comfy.process.pid], step.done, 400)
    finally:
        comfy.post("/splitreel/free")
        (comfy.models / name).unlink(missing_ok=True)
    print(f"{private / 1e9:.1f} GB of private memory")
    assert [cost["collectives"]["ulysses_in"] for cost in step.result()] == [48, 48] and private < 6e9
