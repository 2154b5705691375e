"""A stock graph on two hosts, from real ComfyUI."""

import shutil

import pytest
from multihost.network import Torchrun, write_clusters

from splitreel.comfyui.shared.installation import find_installation
from support.comfy_server import ComfyServer
from support.graphs import LtxGraph, error

pytestmark = [pytest.mark.multihost, pytest.mark.comfyui, pytest.mark.release]


def test_a_stock_graph_with_a_lora_runs_on_two_hosts_and_one_with_a_patch_stays_on_this_one(further_host, tmp_path):
    installation = find_installation()
    with ComfyServer(tmp_path / "main") as comfy:
        write_clusters(comfy.base / "user/splitreel/clusters.json")
        shutil.copytree(comfy.models, tmp_path / "elsewhere")
        options = ["--comfyui", installation.root, "--models", tmp_path / "elsewhere"]
        attic = Torchrun(further_host, tmp_path, *options, python=installation.python).start()
        try:
            for name, launcher in [("stock", None), ("launched", {"devices": "cluster:1+2", "layout": "ring"})]:
                graph = LtxGraph("2.5", launcher)
                graph.model = graph.lora()
                graph.save(*graph.sample(graph.empty()), name)
                comfy.run(graph.prompt)
            graph = LtxGraph("2.5", launcher)
            graph.model = graph.make("stock.stand_ins:change", graph.model, how="by_position", nonce=0)
            graph.keep(graph.sample(graph.empty())[0], "patched")
            calls = comfy.pool("cluster:1+2")["calls"]
            mapped = {file.path for worker in attic.workers() for file in worker.memory_maps()}
            comfy.wait(patched := comfy.queue(graph.prompt))
            assert "Code goes to no other host" in comfy.notices(patched)[0]
            assert comfy.pool("cluster:1+2")["calls"] == calls
            hosts = [worker["host"] for worker in comfy.pool("cluster:1+2")["workers"]]
        finally:
            attic.kill()
        assert max(error(comfy, f"launched{part}", f"stock{part}") for part in ("", " sound")) <= 1e-4
    assert hosts == ["main", "attic", "attic"]
    assert not any(path.startswith(str(comfy.models)) for path in mapped)
