"""Blocks that are replayed from fixed buffers, as CUDA graphs are, against the live stock result."""

import pytest

pytestmark = pytest.mark.comfyui


def on(count, layout="ulysses", **options):
    return {"devices": f"cpu:{count}", "layout": layout, **options}


def worst(result, measure="absolute"):
    return max(error[measure] for error in result["errors"])


@pytest.mark.parametrize(
    ("name", "layout", "kinds"),
    [
        ("2.5", "ulysses=2 chunks=2", ["plain", "stg", "i2v", "guides_strength"]),
        ("2.0", "ring=2 chunks=2 relay", ["guides_mask"]),
        ("video", "batch=2", ["inpaint"]),
    ],
)
def test_replays_follow_every_input(comfy, name, layout, kinds):
    result = comfy.call("stock.replays:steps", name=name, parallel_config=on(2, layout), kinds=kinds, count=5)
    assert worst(result) < 1e-4 and result["faults"] == [[None]] * 2
    assert result["replayed"][0] == [0, 0] and result["replayed"][3:] == [[2 * len(kinds)] * 2] * 2
    assert result["note"].startswith("2 blocks are replayed")


@pytest.mark.parametrize(("name", "count", "blocks"), [("5b", 1, 2), ("vace", 2, 4 + 2 * 2)])
def test_wan_is_replayed_with_its_side_branch(comfy, name, count, blocks):
    result = comfy.call("stock.replays:steps", name=name, parallel_config=on(2, "ulysses" if count > 1 else "single"))
    assert worst(result) < 1e-4 and result["replayed"][-1] == [blocks] * count + [0] * (2 - count)


@pytest.mark.parametrize("name", ["curves", "full"])
def test_h3_is_replayed_unless_its_modulation_comes_from_a_table(comfy, name):
    result = comfy.call("stock.replays:steps", name=name, parallel_config=on(2), kinds=["keyframes"] * 3, count=3)
    assert worst(result) < 1e-4 and result["faults"] == [[None]] * 2
    assert [min(each) > 0 for each in result["replayed"]] == [False, name == "curves", name == "curves"]


def test_a_recording_is_compared_at_another_timestep(comfy):
    kinds = ["guides_mask"] * 4  # as with several kinds of guidance
    result = comfy.call(
        "stock.replays:steps", name="2.5", parallel_config=on(2), kinds=kinds, fault="stale input", count=2
    )
    assert worst(result) < 1e-4 and result["replayed"] == [[0, 0], [3 * 2, 0]]


def test_quantised_weights_are_replayed(comfy):
    result = comfy.call("stock.replays:steps", name="2.5-int8", parallel_config=on(2), kinds=["plain"])
    assert worst(result, "relative") < 0.02 and result["replayed"][-1] == [2, 2]


@pytest.mark.parametrize(
    ("fault", "said"), [("stale input", "other bits"), ("host sync", "reads a value on the host"), ("no room", None)]
)
@pytest.mark.release_except("stale")
def test_a_rank_that_cannot_replay_runs_its_blocks_beside_one_that_does(comfy, fault, said):
    config = on(2)
    result = comfy.call("stock.replays:steps", name="2.5", parallel_config=config, kinds=["guides_mask"], fault=fault)
    assert worst(result) < 1e-4 and result["replayed"][-1] == [2, 0]
    (first,), (second,) = result["faults"]
    assert first is None and (said in second if said else second is None)


@pytest.mark.parametrize("weights", ["stream", "shard"])
def test_weights_that_are_fetched_run_eagerly(comfy, weights):
    config = on(2, weights=weights)
    result = comfy.call("stock.replays:steps", name="2.5", parallel_config=config, kinds=["plain"])
    assert worst(result) < 1e-4 and result["replayed"] == [[0, 0]] * 4


@pytest.mark.release
def test_graphs_go_when_a_lora_comes_and_before_any_weight_does(comfy):
    result = comfy.call("stock.replays:with_moving_weights", parallel_config=on(2))
    assert worst(result) < 1e-4 and result["replayed"] == [0, 0, 0, 2] * 3
    assert all(of_all > 0 == of_weights for ((of_all, of_weights),) in result["freed"])


@pytest.mark.parametrize(("layout", "rank"), [("ulysses=2", 0), ("ulysses=8", 7)])
@pytest.mark.release_except("ulysses=2")
def test_a_warm_step_at_released_size_launches_little_and_adds_no_wait_for_the_device(comfy, layout, rank):
    stock = comfy.call("stock.warm_step:counts", layout="", rank=0)
    eager, replayed = (comfy.call("stock.warm_step:counts", layout=layout, rank=rank, with_graphs=g) for g in (0, 1))
    assert 100 < stock["block"]["launches"] < eager["block"]["launches"] <= stock["block"]["launches"] + 40
    assert replayed["block"] == {"launches": 8} and not replayed["fault"]  # four graphs; video and audio, in and out
    for split in (eager, replayed):
        assert "syncs" not in split["block"] and split["outside"].get("syncs", 0) <= stock["outside"].get("syncs", 0)
        assert split["exchanges"] == 2 * 3 + 1
