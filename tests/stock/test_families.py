"""One splitter reads every family's plan, and leaves blocks that a compiler can take whole."""

import io
import re
import tokenize

import pytest

from support.comfy_server import PACK
from support.graphs import LtxGraph, error
from support.wan_graphs import WanGraph

TWO = {"devices": "cpu:2", "layout": "ulysses"}


@pytest.mark.comfyui
def test_a_family_in_a_folder_of_its_own_runs_split(comfy):
    error, collectives = comfy.call("stock.new_family:compare", parallel_config=TWO)
    assert error <= 1e-4 and collectives == {"ulysses_in": 2, "ulysses_out": 2, "gather": 1}


def test_no_code_outside_a_familys_folder_names_it():
    files = [file for folder in ("comfyui", "nodes", "prompts") for file in (PACK / folder).rglob("*.py")]
    named = {
        f"{file.relative_to(PACK)}: {token.string}"
        for file in files
        if "families" not in file.parts and file.name != "pipeline_nodes.py"  # pipelines are diffusers' and MAGI-2
        for token in tokenize.generate_tokens(io.StringIO(file.read_text(encoding="utf-8")).readline)
        if token.type in (tokenize.NAME, tokenize.STRING) and not token.string.startswith('"""')
        if re.search(r"ltx|lightricks|minimax|(?<![a-z])(wan(?!t)|h3)", token.string, re.I)
    }
    assert len(files) > 40 and named == set()


def ltx(name):
    def build(launcher, keep, change, seed):
        graph = LtxGraph(name, launcher, change, connect=False)
        graph.keep(graph.sample(graph.empty(), seed=seed, steps=10, cfg=1.0)[0], f"{keep} latent")
        return graph

    return build


def wan(launcher, keep, change, seed):
    graph = WanGraph("t2v", launcher, keep, steps=[change] if change else [], cfg=1.0)
    for node in graph.prompt.values():
        if node["class_type"] == "KSamplerAdvanced":
            node["inputs"] |= {"noise_seed": seed, "steps": 10, "end_at_step": 10}
    return graph


@pytest.mark.comfyui
@pytest.mark.parametrize("build", [ltx("video"), ltx("2.5"), wan], ids=["LTX-Video", "LTX-2.5", "Wan"])
@pytest.mark.release_except("LTX-Video")
def test_a_split_block_compiles_as_one_graph_and_only_once(comfy, build):
    def compiled(graph):
        return graph.make("stock.stand_ins:compile_blocks", graph.model, fullgraph=True)

    def count_graphs():
        return comfy.call("stock.inspector:ask_workers", devices="cpu:2", method="compiled_graphs")

    comfy.call("stock.wan_calls:write_files")
    comfy.call("stock.wan_calls:narrow_workers", devices="cpu:2")
    before = count_graphs()
    for seed in (1, 2):
        comfy.run(build(TWO, "eager", None, seed).prompt)
        comfy.wait(prompt_id := comfy.queue(build(TWO, "compiled", compiled, seed).prompt))
        assert not comfy.notices(prompt_id) and error(comfy, "compiled latent", "eager latent") <= 1e-4
        assert count_graphs() == [count + 1 for count in before]
