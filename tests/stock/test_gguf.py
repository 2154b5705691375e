"""GGUF files, against the real ComfyUI-GGUF."""

import pytest

from support import packs
from support.comfy_server import ComfyServer
from support.wan_graphs import assert_as_stock, wan_file

pytestmark = [pytest.mark.comfyui, pytest.mark.packs]


@pytest.fixture(scope="module")
def server(comfy, tmp_path_factory):
    if packs.MISSING:
        pytest.skip(packs.MISSING)
    options = {"models_from": comfy.models, "packs": [packs.FOLDER / "ComfyUI-GGUF"]}
    with ComfyServer(tmp_path_factory.mktemp("gguf"), comfy.flags, **options) as server:
        server.call("stock.with_packs:pass_gguf_config")
        yield server


@pytest.mark.release
def test_bf16_tensors_with_a_lora_on_biases_and_norms_give_stocks_video(server):
    name = "wan-bf16.gguf"

    def lora(graph):
        return graph.LoraLoaderModelOnly(model=graph.model, lora_name=wan_file("biases"), strength_model=0.8)

    server.call("stock.gguf_types:write_wan", name=name)
    options = {"loader": lambda graph: graph.UnetLoaderGGUF(unet_name=name), "steps": [lora]}
    assert assert_as_stock(server, "i2v", {"devices": "cpu:2", "layout": "ulysses"}, **options) == []


def test_every_type_in_every_kind_of_layer_equals_the_packs(server):
    cases, unequal = server.call("stock.gguf_types:unequal_layers")
    assert cases >= 11 * 5 and unequal == []


def test_an_unquantised_weight_is_patched_in_float32_as_in_the_pack(server):
    assert server.call("stock.gguf_types:patches_as_the_pack_where_comfyui_takes_float16")


def test_fused_kernels_of_later_comfyuis_are_told_to_call_a_layers_forward(server):
    assert server.call("stock.gguf_types:asks_for_its_forward") is True
