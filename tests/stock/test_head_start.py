"""Workers start and load while other nodes run."""

import pytest

from support.graphs import LtxGraph, error

pytestmark = pytest.mark.comfyui

SPLIT = {"devices": "cpu:2", "layout": "ulysses"}


def test_workers_start_before_the_launcher_runs_and_load_before_the_sampler_does(comfy):
    """Each of the two waiting nodes would run into its deadline if only a call set the workers going."""

    def wait(graph, models):
        return graph.make("stock.scale:once_the_pool_has", graph.model, devices="cpu:2", models=models)

    comfy.post("/splitreel/stop")
    before, seed = comfy.pool("cpu:2"), comfy.fresh_seed()
    for name, launcher in [("launched", SPLIT), ("stock", None)]:
        graph = LtxGraph("2.3", launcher, launcher and (lambda graph: wait(graph, 0)), connect=False)
        graph.model = wait(graph, 1) if launcher else graph.model
        graph.keep(graph.sample(graph.empty(), seed=seed)[0], name)
        comfy.run(graph.prompt)
    after = comfy.pool("cpu:2")
    assert [after[name] - before[name] for name in ("starts", "loads")] == [1, 1]
    assert error(comfy, "launched", "stock") <= 1e-4
