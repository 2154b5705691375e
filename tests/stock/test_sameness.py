"""Whatever a node does to a model, the video is stock's. `test_any_graph.py` has one case of each kind."""

import pytest
from stock.test_any_graph import SPLIT, run

from support.graphs import LtxGraph, error

pytestmark = pytest.mark.comfyui


@pytest.mark.release_except("0-")
@pytest.mark.parametrize(("seed", "count"), [(0, 24), (1, 120)])
def test_a_random_change_gives_stocks_result(comfy, seed, count):
    results, stays_unsplit = comfy.call("stock.tampering:random_changes", seed=seed, count=count)
    assert [(what, error) for _, what, _, error in results if error > 1e-4] == []
    assert len({kind for kind, _, effect, _ in results if effect > 1e-3}) >= (4 if count > 100 else 3)
    assert not stays_unsplit


@pytest.mark.parametrize("place", ["before", "after"])
def test_a_write_to_the_base_model_reaches_the_other_branch(comfy, place):
    def write(graph, model):
        return graph.make("stock.stand_ins:change", model, how="model_sampling", nonce=comfy.fresh_seed())

    for name, launcher, writes in [("unchanged", None, False), ("stock", None, True), ("launched", SPLIT, True)]:
        graph = LtxGraph("2.5", connect=False)
        loader = graph.model

        def launch(model, launcher=launcher, graph=graph):
            return graph.SplitreelLauncher(model=model, **launcher) if launcher else model

        if writes:
            graph.model = launch(write(graph, loader)) if place == "before" else write(graph, launch(loader))
        first = graph.sample(graph.empty(), seed=comfy.fresh_seed(), cfg=1.0)[0]
        graph.model = launch(loader)
        second = graph.make("stock.stand_ins:empty_like", first)  # so that this branch runs second
        graph.keep(graph.sample(second, cfg=1.0, start=0.8)[0], name)
        notices, calls = run(comfy, graph)
    assert calls and not notices
    assert error(comfy, "launched", "stock") <= 1e-4 < 1e-2 < error(comfy, "unchanged", "stock")


@pytest.mark.parametrize("how", ["by_batch", "known_by_batch", "wrapper_by_batch"])
@pytest.mark.release_except("known")
def test_other_code_gets_the_guidance_calls_that_stock_makes(comfy, how):
    """The first model is so large by ComfyUI's estimate that its branches do not fit in one call."""
    for factor in (1e9, 0.0):
        for name, launcher in [(f"stock {factor}", None), ("launched", SPLIT)]:

            def change(graph, factor=factor):
                nonce = comfy.fresh_seed()
                model = graph.make("stock.stand_ins:with_memory_factor", graph.model, factor=factor, nonce=nonce)
                return graph.make("stock.stand_ins:change", model, how=how, nonce=nonce)

            graph = LtxGraph("2.5", launcher, change, connect=False)
            graph.keep(graph.sample(graph.empty())[0], name)
            notices, calls = run(comfy, graph)
        assert error(comfy, "launched", f"stock {factor}") <= 1e-4 and not notices
        assert calls == 2 + (4 if factor else 2)  # two texts, and two steps
    assert error(comfy, "stock 0.0", "stock 1000000000.0") > 1e-2


def test_autocast_around_the_model_reaches_the_workers(comfy):
    for name, launcher, how in [("plain", None, None), ("stock", None, "autocast"), ("launched", "single", "autocast")]:
        graph = LtxGraph("2.5", launcher and SPLIT | {"layout": launcher}, connect=False)
        graph.model = graph.make("stock.stand_ins:change", graph.model, how=how, nonce=0) if how else graph.model
        graph.keep(graph.sample(graph.empty())[0], name)
        notices, calls = run(comfy, graph)
    assert error(comfy, "launched", "stock") <= 1e-4 < 1e-2 < error(comfy, "plain", "stock") and calls and not notices
    for node in graph.prompt.values():
        node["inputs"] |= {"layout": "ulysses"} if node["class_type"] == "SplitreelLauncher" else {}
    assert run(comfy, graph)[0] == []
    assert comfy.call("support.in_server:compare_kept", first="launched", second="stock")["relative"] <= 0.03


def test_weights_are_read_only_once_an_unknown_node_has_held_the_model(comfy):
    def digests_read(launcher, change=None):
        graph = LtxGraph("2.0", launcher, change, connect=False)
        latent = graph.sample(graph.empty(), seed=comfy.fresh_seed(), cfg=1.0)[0]
        counted = graph.TestCall(function="stock.stand_ins:digests_counted", arguments="{}", a=latent)
        return int(comfy.run(graph.prompt)[counted.id]["text"][0])

    comfy.post("/free", {"unload_models": True, "free_memory": True})
    comfy.call("stock.stand_ins:count_digests")
    try:
        assert digests_read(SPLIT) == digests_read(SPLIT) == 0
        digests_read(None, lambda graph: graph.make("stock.stand_ins:same", graph.model))
        assert digests_read(SPLIT) > 0
    finally:
        comfy.call("stock.stand_ins:undo")
