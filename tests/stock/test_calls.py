"""Every kind of call of the network, against the live stock result."""

import sys

import pytest

from support.comfy_server import PromptFailed
from support.graphs import start_sampling

pytestmark = pytest.mark.comfyui

FAMILIES = ["video", "2.0", "2.3", "2.5"]
HARD_KINDS = ["prime", "two_tokens", "inpaint", "guides_mask", "guides_hidden", "iclora"]


ONE_GATHER = {"gather": 1}  # of the output
MODES = ["auto", "replicate", "shard", "stream"]
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def on(count, layout="ulysses", **options):
    return {"devices": f"cpu:{count}", "layout": layout, **options}


def assert_within(errors, measure, limit):
    assert errors and {kind: error for kind, error in errors.items() if error[measure] > limit} == {}


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.release_except("video-3", "2.5-2")
def test_float32_calls_match_stock(comfy, name, count):
    assert_within(comfy.call("stock.calls:compare", name=name, parallel_config=on(count)), "absolute", 1e-4)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize(("name", "lora"), [("2.5", True), ("2.3-fp8", False), ("2.5-int8", False), ("2.5-int8", True)])
@pytest.mark.release_except("-2")
def test_loras_and_quantised_files_match_stock(comfy, name, lora, count):
    errors = comfy.call(
        "stock.calls:compare", name=name, parallel_config=on(count), lora=lora, kinds=["plain", "iclora"]
    )
    assert_within(errors, *(("absolute", 1e-4) if name == "2.5" else ("relative", 0.02)))


@pytest.mark.parametrize("name", ["video", "2.5"])
@pytest.mark.parametrize(
    "layout",
    [
        "ulysses=4 chunks=2",
        "ring=3 chunks=2",
        "ring=4 chunks=2 relay",
        "hybrid",
        "batch=2 ring=2 relay",
        "batch=2",
        "ulysses=3 chunks=2 shares=0:60:30:10",
        "ring=2 relay shares=20:0:80",
    ],
)
@pytest.mark.release_except("ulysses=4 chunks=2-2.5", "ring=2 relay-2.5")
def test_every_layout_matches_stock(comfy, name, layout):
    kinds = HARD_KINDS + ["stg", "ref_audio", "video_only", "i2v_audio_given"] * (name != "video")
    assert_within(
        comfy.call("stock.calls:compare", name=name, parallel_config=on(4, layout), kinds=kinds), "absolute", 1e-4
    )


@pytest.mark.parametrize("kernel", ["torch", "chunked", "reference"])
@pytest.mark.release_except("torch")
def test_every_kernel_matches_stock(comfy, kernel):
    errors = comfy.call("stock.calls:compare", name="2.3", parallel_config=on(3, kernel=kernel), kinds=HARD_KINDS)
    assert_within(errors, "absolute", 1e-4)


@pytest.mark.parametrize(("name", "layout"), [("video", "ulysses"), ("2.5", "ulysses"), ("2.5", "ring")])
@pytest.mark.release_except("2.5-ulysses")
def test_bfloat16_stays_within_its_rounding(comfy, name, layout):
    errors = comfy.call("stock.calls:compare", name=name, parallel_config=on(3, layout), dtype="bfloat16")
    assert_within(errors, "relative", 0.03)


@pytest.mark.parametrize("weights", ["shard", "stream"])
@pytest.mark.parametrize(
    ("name", "lora"), [("video", False), ("2.0", False), ("2.5", True), ("2.3-fp8", False), ("2.5-int8", True)]
)
@pytest.mark.release_except("2.5-int8-True-shard")
def test_sharded_and_streamed_weights_match_stock(comfy, name, lora, weights):
    errors = comfy.call("stock.calls:compare", name=name, parallel_config=on(4, weights=weights), lora=lora)
    assert_within(errors, *(("relative", 0.02) if "-" in name else ("absolute", 1e-4)))


@pytest.mark.parametrize("weights", ["replicate", "shard", "stream"])
@pytest.mark.release_except("stream")
def test_a_lora_after_the_launcher_applies_changes_and_comes_off(comfy, weights):
    effects = comfy.call("stock.calls:lora_effects", parallel_config=on(2, weights=weights))
    assert effects.pop("effect")["absolute"] > 0.05
    assert effects["removed"]["absolute"] == 0
    assert_within(effects, "absolute", 1e-4)


@pytest.fixture
def rig(comfy):
    """Two workers on the strict link, with forced copies and devices of a given size."""
    yield lambda capacity=None: comfy.call(
        "stock.calls:rig", parallel_config=on(2), strict=True, copies=True, capacity=capacity and [capacity] * 2
    )
    comfy.call("stock.calls:rig", parallel_config=on(2))


@pytest.mark.parametrize("weights", MODES)
@pytest.mark.parametrize(("name", "capacity"), [("2.5-deep", 15_000_000), ("2.5-deep-int8", 7_500_000)])
@pytest.mark.release_except("7500000-auto")
def test_a_model_that_only_partly_fits_matches_stock_on_the_rigs(comfy, rig, name, capacity, weights):
    rig(None if weights == "shard" else capacity)
    parallel_config = on(2, "ulysses" if "int8" in name else "ring=2 relay", weights=weights)
    errors = comfy.call(
        "stock.calls:compare", name=name, parallel_config=parallel_config, lora=True, kinds=["plain", "iclora"]
    )
    assert_within(errors, *(("relative", 0.02) if "int8" in name else ("absolute", 1e-4)))
    note = comfy.pool("cpu:2")["notes"]["weights"]
    assert note.startswith(weights if weights in ("shard", "stream") else "partial"), note


@pytest.mark.parametrize("weights", MODES)
@pytest.mark.release_except("shard")
def test_a_cancel_on_the_rigs_keeps_the_workers(comfy, rig, weights):
    rig(None if weights == "shard" else 22_000_000)
    launcher = on(2, "ring", weights=weights)
    prompt, before = start_sampling(comfy, launcher, size=(96, 64, 17), calls=2, name="2.5-deep")
    comfy.post("/interrupt")
    with pytest.raises(PromptFailed, match="interrupted"):
        comfy.wait(prompt, 60)
    errors = comfy.call("stock.calls:compare", name="2.5-deep", parallel_config=launcher, kinds=["plain"])
    assert_within(errors, "absolute", 1e-4)
    assert comfy.pool("cpu:2")["starts"] == before["starts"]


def test_a_relay_uploads_no_weight_twice(comfy, rig):
    rig()
    report = comfy.call(
        "stock.calls:costs", name="2.5", parallel_config=on(2, "ring=2 chunks=2 relay", weights="stream")
    )
    assert [cost["uploaded_bytes"] for cost in report["costs"]] == [report["block_bytes"]] * 2


@pytest.mark.parametrize("weights", MODES)
@pytest.mark.parametrize("name", ["video", "2.5"])
@pytest.mark.release
def test_every_type_of_patch_on_every_kind_of_weight_matches_stock(comfy, rig, name, weights):
    rig()
    report = comfy.call("stock.weight_patches:compare", name=name, parallel_config=on(2, weights=weights))
    assert [kind for kind, effect in report["effects"].items() if effect["absolute"] <= 1e-2] == []
    assert_within(report["errors"], "absolute", 1e-4)


def test_workers_keep_a_loras_tensors_once_and_only_while_comfyui_does(comfy):
    comfy.post("/free", {"unload_models": True, "free_memory": True})  # earlier graphs' LoRAs are still cached
    comfy.call("stock.calls:rig", parallel_config=on(2))
    assert comfy.call("stock.calls:kept_loras", parallel_config=on(2)) == [1, 1, 1, 0]


@linux
def test_fp8_weights_are_cast_on_the_device_and_not_copied_on_the_host(comfy, rig):
    rig()
    error, mapped = comfy.call("stock.calls:fp8_worker", parallel_config=on(2, weights="stream"))
    assert error["absolute"] <= 1e-4 and mapped == [[1.0], [1.0]]


@linux
def test_under_highvram_the_callers_copy_gives_way_and_comes_back(comfy):
    mapped, (launched_error, stock_error) = comfy.call("stock.calls:under_highvram")
    assert mapped == [0, 1, 0] and launched_error <= 1e-4 and stock_error == 0


def test_an_ltx_2_block_takes_three_collectives_and_sends_no_video_for_audio(comfy):
    report = comfy.call("stock.calls:costs", name="2.5", parallel_config=on(4, "ulysses=4"))
    for cost in report["costs"]:
        assert (
            cost["collectives"]
            == dict.fromkeys(["ulysses_in", "ulysses_out", "replicated"], report["blocks"]) | ONE_GATHER
        )
        # To each of 3 peers: 13 audio tokens x 8 heads x (8 channels and a log-sum-exp), in float32.
        assert cost["bytes_sent"]["replicated"] == report["blocks"] * 3 * 13 * 8 * 9 * 4
        # And 10 of the 40 video tokens x Q, K and V x 2 of the 8 heads x 16 channels.
        assert cost["bytes_sent"]["ulysses_in"] == report["blocks"] * 3 * 10 * 3 * 2 * 16 * 4


def test_where_a_model_allows_it_the_text_is_projected_once_and_again_when_it_changes(comfy):
    report = comfy.call("stock.calls:with_other_texts", parallel_config=on(2))
    assert_within(report["errors"], "absolute", 1e-4)
    assert report["texts_kept"] == [2, 2]


@pytest.mark.parametrize("layout", ["ulysses=3 shares=60:30:10", "ring=3 shares=97:2:1"])
def test_ranks_that_divide_the_text_gather_once_for_the_video_and_once_for_the_audio(comfy, layout):
    error, gathers_per_block = comfy.call("stock.calls:with_a_free_link", parallel_config=on(3, layout))
    assert error <= 1e-4 and gathers_per_block == [2, 2, 2]


def test_an_ltx_video_block_takes_two_collectives(comfy):
    report = comfy.call("stock.calls:costs", name="video", parallel_config=on(2, "ulysses=2"))
    for cost in report["costs"]:
        assert cost["collectives"] == dict.fromkeys(["ulysses_in", "ulysses_out"], report["blocks"]) | ONE_GATHER
