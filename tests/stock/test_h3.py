"""ComfyUI's MiniMax H3 behind the launcher, against the same ComfyUI without it."""

import pytest

from splitreel.benchmarks.machines import MACHINES

pytestmark = pytest.mark.comfyui

TWO = {"devices": "cpu:2", "layout": "ulysses"}


def compare(comfy, name, config=TWO, **options):
    return comfy.call("stock.h3_calls:compare", name=name, parallel_config=config, **options)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.release)


@pytest.mark.parametrize("name", ["full", "curves"])
@pytest.mark.parametrize(
    ("count", "layout", "weights"),
    [
        (2, "ulysses=2", "auto"),
        (2, "ring=2 chunks=2", "stream"),
        (3, "ulysses=3 chunks=2", "shard"),
        (3, "ulysses=2 shares=15:0:85", "replicate"),
        slow(4, "ring=2 ulysses=2", "shard"),
    ],
)
@pytest.mark.release_except("curves")
def test_every_kind_of_call_in_every_layout_and_weights_mode(comfy, name, count, layout, weights):
    result = compare(comfy, name, {"devices": f"cpu:{count}", "layout": layout, "weights": weights})
    assert result["absolute"] <= 1e-4 and result["layout"].startswith(layout)


@pytest.mark.parametrize(("name", "more"), [("curves", {}), ("full", {"modulation": 1})])
def test_a_block_takes_two_collectives(comfy, name, more):
    collectives = compare(comfy, name, kinds=["references"])["collectives"]
    assert collectives == {"ulysses_in": 2, "ulysses_out": 2, "gather": 1} | more


@pytest.mark.parametrize(("suffix", "dtype"), [("", "bfloat16"), ("-fp8", None), ("-int8", None)])
@pytest.mark.parametrize(("name", "weights"), [("full", "stream"), ("curves", "shard")])
def test_every_format_with_a_lora(comfy, name, weights, suffix, dtype):
    options = {"dtype": dtype, "lora": 0.8, "kinds": ["keyframes", "raw text"]}
    assert compare(comfy, name + suffix, TWO | {"weights": weights}, **options)["relative"] <= 2e-2


def test_full_adaln_is_read_once_for_a_sampling_and_again_for_another_lora(comfy):
    error, uploads = comfy.call("stock.h3_calls:adaln_readings", parallel_config=TWO, sampler="res_multistep")
    assert error <= 1e-4 and [any(step) for step in uploads] == [True, False, False, False, False] * 2


def test_a_timestep_off_the_schedule_makes_each_rank_read_only_its_own_blocks_adaln(comfy):
    error, uploads = comfy.call("stock.h3_calls:adaln_readings", parallel_config=TWO, sampler="dpm_2")
    assert error <= 1e-4 and all(1 <= layers < 1.5 for call in uploads[1:8:2] for layers in call)
    assert not any(layers for call in uploads[2:9:2] for layers in call)


def test_the_estimate_of_activations_is_never_below_their_peak_nor_a_quarter_above(comfy):
    layouts = ["", "ulysses=2", "ulysses=8 chunks=4", "ring=2", "ring=2 ulysses=4", "ulysses=2 shares=70:30"]
    counts = {layout: comfy.call("stock.h3_sizes:count", layout=layout) for layout in layouts}
    assert all(peak <= estimate <= 1.25 * peak for peak, estimate in counts.values()), str(counts)


@pytest.mark.parametrize("profile", MACHINES)
@pytest.mark.release
def test_the_released_int8_file_runs_within_the_memory_of_every_profile(comfy, profile):
    reports = comfy.call("stock.h3_sizes:steps", profile=profile)
    assert reports
    for step in reports:
        assert 19e9 < step["whole"] < 20e9 and step["peak"] <= step["capacity"]
        assert step["moved"] <= max(step["whole"] - step["held"], 0)
    layout = reports[0]["layout"].replace("single", "")
    assert comfy.call("stock.h3_sizes:dry_run", layout=layout, rank=0, blocks=2)["output"][-1] == "cuda"


@pytest.mark.parametrize(("layout", "rank"), [("ulysses=2 chunks=4 shares=70:30", 1), ("ring=2 ulysses=4", 0)])
@pytest.mark.release
def test_the_released_size_runs_on_fake_cuda_tensors(comfy, layout, rank):
    run = comfy.call("stock.h3_sizes:dry_run", layout=layout, rank=rank, blocks=50)
    assert run["parameters"] > 19e9 and run["output"] == [[1, 24, 37, 30, 54], [1, 32, 2, 207], "cuda"]
    assert run["collectives"]["gather"] == 1


@pytest.mark.release
def test_little_work_is_done_again_on_every_rank_and_the_planner_knows_the_bytes(comfy):
    layouts = "", "ring=2 ulysses=4"
    whole, share = (comfy.call("stock.h3_sizes:dry_run", layout=layout, rank=0, blocks=2) for layout in layouts)
    assert 1 <= 8 * share["flops"] / whole["flops"] < 1.02
    assert sum(size for name, size in share["bytes"].items() if name != "gather") == share["planned_bytes"]
