"""Whole MiniMax H3 graphs on tiny files: ComfyUI's own templates, and the nodes that users add."""

import pytest

from splitreel.prompts.rewiring import rewire
from support import h3_graphs
from support.graphs import Graph, error

pytestmark = pytest.mark.comfyui

TEMPLATES = ["i2v", "r2v", "t2v"]
TWO = {"devices": "cpu:2", "layout": "ulysses"}


def run_template(comfy, name, devices, is_turbo, keep):
    graph = Graph()
    graph.prompt = prompt = comfy.call("stock.h3_templates:prompt", name=name)
    if devices:
        assert len(rewire(prompt, devices).added) == 1
    (video,) = [prompt.pop(key) for key, node in list(prompt.items()) if node["class_type"] == "CreateVideo"]
    for node in list(prompt.values()):
        h3_graphs.shrink(node, "full" if name == "r2v" else "curves")
        values = {
            "PrimitiveFloat": {"value": 0.2},
            "PrimitiveInt": {"value": 3},
            "PrimitiveBoolean": {"value": is_turbo},
            "SplitreelLauncher": {"layout": "ulysses"},
        }
        node["inputs"] |= values.get(node["class_type"], {})
    links = video["inputs"] | {"latent": prompt[video["inputs"]["images"][0]]["inputs"]["samples"]}
    for part in ("images", "audio", "latent"):
        inputs = {"function": "support.in_server:keep", "arguments": f'{{"name": "{keep} {part}"}}', "a": links[part]}
        prompt[part] = {"class_type": "TestCall", "inputs": inputs | {"nonce": str(comfy.fresh_seed())}}
    comfy.wait(prompt_id := comfy.queue(prompt))
    return comfy.notices(prompt_id)


def test_no_official_template_is_left_out(comfy):
    assert comfy.call("stock.h3_templates:names") == TEMPLATES


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.release_except("t2v-2")
def test_an_official_template_equals_stock_in_picture_and_sound(comfy, name, count):
    """With five heads. On an even number of workers, the template's switch for its Turbo LoRA is on."""
    devices, is_turbo = f"cpu:{count}", count % 2 == 0
    comfy.call("stock.h3_templates:prepare", devices=devices)
    run_template(comfy, name, None, is_turbo, "stock")
    assert run_template(comfy, name, devices, is_turbo, "launched") == []
    assert all(error(comfy, f"launched {part}", f"stock {part}") <= 1e-4 for part in ("images", "audio", "latent"))
    assert f"on {count} of {count} workers" in comfy.pool(devices)["notes"]["layout"]


def easy_cache(graph):
    settings = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
    return graph.EasyCache(model=graph.model, **settings)


def shifts(graph):
    return graph.MiniMaxH3SigmaShift(model=graph.model, shift_video=5.0, shift_audio=2.0)


def backend(graph):
    return graph.make("stock.h3_calls:with_backend", graph.model, name="sub_quad")


@pytest.mark.parametrize("step", [easy_cache, shifts, backend])
def test_comfyuis_own_add_ons_run_split(comfy, step):
    before = comfy.pool("cpu:2")["calls"]
    assert h3_graphs.assert_as_stock(comfy, TWO, [step], steps=12) == []
    assert (comfy.pool("cpu:2")["calls"] - before < 12) == (step is easy_cache)


@pytest.mark.parametrize("how", ["block", "attn", "mlp", "adaln_proj.linear", "timesteps"])
@pytest.mark.release_except("block", "timesteps")
def test_unknown_code_sees_all_rows(comfy, how):
    def patched(graph):
        return graph.make("stock.h3_calls:patched", graph.model, how=how)

    assert h3_graphs.assert_as_stock(comfy, TWO, [patched]) == []


def test_an_unknown_attention_override_runs_unsplit_and_says_so(comfy):
    def sparse(graph):
        return graph.make("stock.h3_calls:patched", graph.model, how="override")

    (notice,) = h3_graphs.assert_as_stock(comfy, TWO, [sparse])
    assert "the attention override" in notice


@pytest.mark.parametrize("name", ["full", "curves"])
@pytest.mark.release_except("full")
def test_a_split_block_compiles_as_one_graph_that_all_blocks_and_later_prompts_share(comfy, name):
    """The first step has one timestep where the others have two, so it takes a graph of its own."""

    def compiled(graph):
        return graph.make("stock.stand_ins:compile_blocks", graph.model, fullgraph=True)

    def count_graphs():
        return comfy.call("stock.inspector:ask_workers", devices="cpu:2", method="compiled_graphs")

    comfy.call("stock.h3_calls:write_files")
    before = count_graphs()
    for seed in (1, 2):
        comfy.run(h3_graphs.sampling(TWO, "eager", [], name, seed=seed))
        comfy.wait(prompt_id := comfy.queue(h3_graphs.sampling(TWO, "compiled", [compiled], name, seed=seed)))
        assert not comfy.notices(prompt_id) and error(comfy, "compiled", "eager") <= 1e-4
        assert all(1 <= now - then <= 2 for now, then in zip(count_graphs(), before, strict=True))
