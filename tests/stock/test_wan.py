"""ComfyUI's Wan models and VAEs behind the launcher, against the same ComfyUI without it."""

import pytest

from splitreel.prompts.rewiring import rewire
from support.graphs import error
from support.wan_graphs import KINDS, WanGraph, assert_as_stock, wan_file

pytestmark = pytest.mark.comfyui

TWO = {"devices": "cpu:2", "layout": "ulysses"}
TILES = {"tile_x": 4, "tile_y": 4, "overlap": 1, "tile_t": 2, "overlap_t": 1}


@pytest.fixture(autouse=True)
def _files(comfy):
    comfy.call("stock.wan_calls:write_files")


def compare(comfy, name, config=TWO, **options):
    return comfy.call("stock.wan_calls:compare", name=name, parallel_config=config, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.release_except("2-t2v", "2-experts", "3-i2v")
def test_a_graph_equals_stock(comfy, count, kind):
    devices = f"cpu:{count}"
    comfy.call("stock.wan_calls:narrow_workers", devices=devices)
    assert assert_as_stock(comfy, kind, {"devices": devices, "layout": "ulysses"}) == []
    notes = comfy.pool(devices)["notes"]
    assert f"on {count} of {count} workers" in notes["layout"] and ("seamless" in notes["decode"]) == (count > 1)


@pytest.mark.parametrize("name", ["t2v", "i2v", "vace", "5b", "control"])
@pytest.mark.parametrize(
    ("count", "layout", "weights"),
    [
        (2, "ring=2 chunks=2", "stream"),
        (2, "batch=2", "shard"),
        (3, "ulysses=2 shares=70:0:30", "stream"),
        (4, "ring=2 ulysses=2", "shard"),
        (4, "batch=2 ulysses=2", "auto"),
    ],
)
@pytest.mark.release_except("stream-t2v", "shard-i2v", "auto-vace")
def test_every_layout_and_weights_mode(comfy, name, count, layout, weights):
    result = compare(comfy, name, {"devices": f"cpu:{count}", "layout": layout, "weights": weights})
    assert result["absolute"] <= 1e-4 and result["layout"].startswith(layout)


@pytest.mark.parametrize("name", ["i2v", "vace"])
def test_the_text_is_projected_once_and_again_when_it_changes(comfy, name):
    report = comfy.call("stock.wan_calls:with_other_texts", name=name, parallel_config=TWO)
    assert max(each["absolute"] for each in report["errors"].values()) <= 1e-4 and report["texts_kept"] == [2, 2]


def test_a_block_takes_two_collectives(comfy):
    assert compare(comfy, "t2v")["collectives"] == {"ulysses_in": 2, "ulysses_out": 2, "gather": 1}


@pytest.mark.parametrize(
    ("name", "gathers"), [("camera", 1), ("scail", 1), ("s2v", 2), ("humo", 6), ("dancer", 2), ("animate", 5)]
)
@pytest.mark.release_except("camera")
def test_a_variant_is_split(comfy, name, gathers):
    result = compare(comfy, name, batch=1)
    assert result["absolute"] <= 1e-4 and result["collectives"]["gather"] == gathers


def test_a_variant_with_its_own_attention_is_named(comfy):
    assert "which the launcher does not split" in comfy.call("stock.wan_calls:with_own_attention")


def test_a_variant_that_fails_its_comparison_runs_unsplit(comfy):
    compare(comfy, "t2v")
    comfy.call("stock.inspector:ask_workers", devices="cpu:2", method="mix_wan_tokens")
    try:
        result = comfy.call("stock.wan_calls:compare_unsplit", name="dancer")
    finally:
        comfy.call("stock.inspector:ask_workers", devices="cpu:2", method="mix_wan_tokens")
    assert result["absolute"] <= 1e-4 and "a split WanDancerModel differs from the whole one" in result["notice"]


@pytest.mark.parametrize("weights", ["auto", "shard", "stream"])
@pytest.mark.release_except("auto")
def test_fp8_and_a_lora(comfy, weights):
    def lora(graph):
        return graph.LoraLoaderModelOnly(model=graph.model, lora_name=wan_file("lora"), strength_model=0.8)

    def scaled(graph):
        return graph.UNETLoader(unet_name=wan_file("fp8"), weight_dtype="default")

    launcher = TWO | {"weights": weights}
    assert assert_as_stock(comfy, "t2v", launcher, steps=[lora]) == []
    assert assert_as_stock(comfy, "t2v", launcher, 2e-2, steps=[lora], loader=scaled) == []
    assert compare(comfy, "t2v", launcher, dtype="float8_e4m3fn")["relative"] <= 2e-2


@pytest.mark.parametrize("kind", ["t2v", "vace"])
@pytest.mark.release
def test_skip_layer_guidance_that_skips_the_first_block(comfy, kind):
    def skip(graph):
        settings = {"scale": 2.0, "start_percent": 0.0, "end_percent": 1.0, "rescaling_scale": 0.0}
        return graph.SkipLayerGuidanceDiT(model=graph.model, double_layers="0", single_layers="", **settings)

    assert assert_as_stock(comfy, kind, TWO, steps=[skip]) == []


@pytest.mark.parametrize("kind", ["5b", "vace"])
@pytest.mark.parametrize("how", ["block", "self_attn", "self_attn.q", "ffn", "option"])
@pytest.mark.release
def test_unknown_code_sees_all_tokens(comfy, kind, how):
    comfy.call("stock.wan_calls:narrow_workers", devices="cpu:2")
    notices = assert_as_stock(
        comfy, kind, TWO, steps=[lambda graph: graph.make("stock.wan_calls:patched", graph.model, how=how)]
    )
    assert ['the option "patches"' in notice for notice in notices] == [True] * (how == "option")


def test_a_step_cache_that_replaces_the_forward_leaves_the_blocks_split(comfy):
    def cached(graph):
        return graph.make("stock.wan_calls:with_step_cache", graph.model)

    comfy.call("stock.wan_calls:narrow_workers", devices="cpu:2")
    assert assert_as_stock(comfy, "t2v", TWO, steps=[cached], cfg=1.0) == []
    first, second = comfy.call("stock.inspector:collectives_of_steps", devices="cpu:2")[-2:]
    assert (first["ulysses_in"], first["gather"]) == (2, 2) and "ulysses_in" not in second


def test_the_experts_of_a_converted_graph_share_a_pool_and_the_second_is_read_ahead(comfy):
    comfy.run(WanGraph("experts", None, "stock", cfg=1.0).prompt)
    prompt = WanGraph("experts", None, "launched", cfg=1.0).prompt
    assert len(rewire(prompt, "cpu:2").added) == 2
    comfy.call("stock.wan_calls:narrow_workers", devices="cpu:2")
    comfy.call("stock.wan_calls:files_read_ahead")
    before = comfy.pool("cpu:2")
    comfy.run(prompt)
    after = comfy.pool("cpu:2")
    assert after["starts"] == before["starts"] and after["calls"] >= before["calls"] + 5
    assert comfy.call("stock.wan_calls:files_read_ahead") == [wan_file("low")]
    assert error(comfy, "launched", "stock") <= 1e-4


@pytest.mark.parametrize("name", ["2.1", "2.2"])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.release_except("2-2.1")
def test_a_decode_equals_stock(comfy, count, name):
    config = {"devices": f"cpu:{count}", "layout": "ulysses"}
    comfy.call("stock.wan_calls:narrow_workers", devices=config["devices"])
    for size, tiles in [((1, 4, 5, 7), None), ((2, 1, 3, 3), None), ((1, 3, 1, 2), None), ((1, 3, 5, 7), TILES)]:
        result = comfy.call(
            "stock.wan_calls:compare_decodes", name=name, parallel_config=config, size=size, tiles=tiles
        )
        assert result["absolute"] <= 1e-4, size
        assert count == 1 or size[0] > 1 or ("tiles" if tiles else "seamless") in result["how"]


@pytest.mark.parametrize(("layout", "rank"), [("ulysses=8", 0), ("ulysses=8", 7), ("ring=2 ulysses=4", 3)])
@pytest.mark.release
def test_the_14b_runs_on_fake_cuda_tensors_for_8_ranks(comfy, layout, rank):
    run = comfy.call("stock.wan_sizes:dry_run", layout=layout, rank=rank, blocks=40)
    assert run["parameters"] > 14e9 and run["output"] == [[1, 16, 21, 90, 160], "cuda"]
    assert [run["collectives"][name] for name in ("ulysses_in", "ulysses_out", "gather")] == [40, 40, 1]
    assert sum(size for name, size in run["bytes"].items() if name != "gather") == run["planned_bytes"]


@pytest.mark.release
def test_little_work_is_done_again_on_every_rank(comfy):
    whole, share = (comfy.call("stock.wan_sizes:dry_run", layout=text, rank=0, blocks=2) for text in ("", "ulysses=8"))
    assert 1 <= 8 * share["flops"] / whole["flops"] < 1.02


@pytest.mark.parametrize("name", ["t2v", "i2v", "vace", "5b"])
@pytest.mark.release_except("t2v")
def test_the_estimate_of_activations_is_never_below_their_peak_nor_a_quarter_above(comfy, name):
    layouts = ["", "ulysses=2", "ulysses=8 chunks=4", "ring=2", "ring=2 ulysses=4", "ulysses=2 shares=70:30"]
    for layout in layouts:
        peak, estimate = comfy.call("stock.wan_sizes:count", name=name, layout=layout)
        assert peak <= estimate <= 1.25 * peak, layout


@pytest.mark.release
def test_the_14b_in_fp8_fits_two_3090s(comfy):
    """The allocator raises if a step does not fit."""
    small, large = comfy.call("stock.wan_sizes:fp8_steps", profile="2 x 3090")
    assert 14e9 < small["held"] < 14.5e9 and small["moved"] == 0 and large["moved"] < 0.35e9  # one block
    assert "=2" in small["layout"] and "=2" in large["layout"]
