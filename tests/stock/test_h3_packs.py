"""MiniMax H3 with the real KJNodes and ComfyUI-GGUF, on a server of their own."""

import pytest

from splitreel.workers.caller import executors
from support import packs
from support.h3_graphs import assert_as_stock, h3_file

pytestmark = [pytest.mark.comfyui, pytest.mark.packs, pytest.mark.release]

THREE = {"devices": "cpu:3", "layout": "ulysses"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if packs.MISSING:
        pytest.skip(packs.MISSING)
    executors.stop_workers()
    with packs.server_with_packs(tmp_path_factory.mktemp("packs")) as server:
        yield server


def chunked(graph):
    return graph.MiniMaxChunkFeedForward(model=graph.model, chunks=2, seq_threshold=256)


def low_vram(graph):
    return graph.MiniMaxLowVRAMAttention(model=graph.model, head_chunks=2)


def sage_forward(graph):
    return graph.MiniMaxH3MemoryEfficientSageAttentionPatch(model=graph.model)


@pytest.mark.parametrize("changes", [[chunked], [low_vram], [sage_forward, low_vram, chunked], [packs.sage]])
def test_kjnodes_patches_run_on_each_ranks_own_rows(server, changes):
    limit = 5e-3 if packs.sage in changes else 1e-4  # that node rounds to float16
    assert assert_as_stock(server, THREE, changes, limit) == []
    collectives = server.call("stock.inspector:last_collectives", devices="cpu:3")
    assert collectives == {"modulation": 1, "ulysses_in": 2, "ulysses_out": 2, "gather": 1}


@pytest.mark.parametrize(("name", "weights"), [("full", "auto"), ("curves", "stream")])
def test_a_gguf_file_runs_split_with_a_lora(server, name, weights):
    def lora(graph):
        return graph.LoraLoaderModelOnly(model=graph.model, lora_name=h3_file(f"{name}-lora"), strength_model=0.8)

    def loader(graph):
        return graph.UnetLoaderGGUF(unet_name=f"h3-{name}.gguf")

    server.call("stock.h3_calls:write_gguf", name=name)
    assert assert_as_stock(server, THREE | {"weights": weights}, [lora], loader=loader) == []
