"""The add-launcher command, on ComfyUI's own LTX templates and on graphs made to mislead it."""

import copy
import json
import re
import subprocess
from pathlib import Path

import pytest

from browser.templates import nodes_of, template, twin
from splitreel.models.comfyui.host import find_installation

pytestmark = pytest.mark.comfyui

LAUNCHER = "SplitreelLauncher"


def makes_ltx_video(path):
    """Other models' templates borrow LTX helper nodes, such as LTXVSeparateAVLatent, but never its conditioning."""
    return re.search(rb'"type":\s*"LTXVConditioning"', path.read_bytes()) is not None


def official_templates():
    """Every local LTX template in ComfyUI's environment."""
    if (installation := find_installation()) is None:
        return []
    code = "import comfyui_workflow_templates_json as package; print(package.__path__[0])"
    folder = Path(subprocess.check_output([installation.python, "-I", "-c", code], text=True, timeout=60).strip())
    return list(filter(makes_ltx_video, sorted(folder.glob("templates/*.json"))))


OFFICIAL = official_templates()


def official(name):
    return json.loads(next(path for path in OFFICIAL if path.stem == name).read_bytes())


def add_launcher(front_end):
    """Run the command, and return what it said."""
    front_end.page.evaluate("""() => {
        window.said = [];
        const toast = app.extensionManager.toast;
        window.unwatch = toast.$onAction(({ name, args }) => name === "add" && said.push(args[0].detail));
    }""")
    front_end.command("Splitreel.AddLauncher")
    return " ".join(front_end.page.evaluate("() => { unwatch(); return said; }"))


def set_launcher_mode(front_end, mode):
    front_end.page.evaluate(
        """([type, mode]) => {
            for (const graph of [app.rootGraph, ...app.rootGraph.subgraphs.values()])
                for (const node of graph.findNodesByType(type)) node.mode = mode;
        }""",
        [LAUNCHER, mode],
    )


def without_launchers(prompt):
    launchers = nodes_of(prompt, LAUNCHER)
    rest = {node_id: copy.deepcopy(node) for node_id, node in prompt.items() if node_id not in launchers}
    for node in rest.values():
        for name, value in node["inputs"].items():
            if isinstance(value, list) and value[0] in launchers:
                node["inputs"][name] = launchers[value[0]]["inputs"][("model", "vae")[value[1]]]
    return rest


def origin(prompt, node, name):
    """The launcher or the loader at which a model or a VAE begins."""
    while True:
        node = prompt[node["inputs"][name][0]]
        if node["class_type"] == LAUNCHER or name not in node["inputs"]:
            return node


def is_ltx(loader):
    return loader["class_type"] != LAUNCHER and any(str(value).startswith("ltx") for value in loader["inputs"].values())


def check_wiring(prompt):
    """In the official templates every LTX file's name begins with "ltx", so a launcher hides exactly those."""
    samplers = [node for node in prompt.values() if {"model", "positive"} <= node["inputs"].keys()]
    decoders = [*nodes_of(prompt, "VAEDecode").values(), *nodes_of(prompt, "VAEDecodeTiled").values()]
    for nodes, name in ((samplers, "model"), (decoders, "vae")):
        origins = [origin(prompt, node, name) for node in nodes]
        assert any(node["class_type"] == LAUNCHER for node in origins)
        assert not any(map(is_ltx, origins))
    for launcher in nodes_of(prompt, LAUNCHER).values():
        assert is_ltx(prompt[launcher["inputs"]["model"][0]]) and is_ltx(prompt[launcher["inputs"]["vae"][0]])
    for node in prompt.values():
        if "audio_vae" in node["inputs"]:
            assert prompt[node["inputs"]["audio_vae"][0]]["class_type"] != LAUNCHER


def test_a_template_that_only_borrows_an_ltx_helper_node_is_not_taken_for_an_ltx_graph(tmp_path):
    path = tmp_path / "another_model.json"
    path.write_text(json.dumps({"nodes": [{"type": "UNETLoader"}, {"type": "LTXVSeparateAVLatent"}]}))
    assert not makes_ltx_video(path)


def test_the_official_templates_are_found():
    assert {"ltxv_text_to_video", "video_ltx2_t2v", "video_ltx2_3_i2v", "video_ltx2_5_t2v"} <= {
        p.stem for p in OFFICIAL
    }


@pytest.mark.parametrize("path", OFFICIAL, ids=lambda path: path.stem)
def test_an_official_template_gains_launchers_and_nothing_else(front_end, path):
    front_end.open(json.loads(path.read_bytes()))
    stock = front_end.prompt()
    assert add_launcher(front_end).startswith("Added")
    launched = front_end.prompt()
    check_wiring(launched)
    assert without_launchers(launched) == stock
    set_launcher_mode(front_end, 4)
    assert front_end.prompt() == stock


def test_it_is_one_undoable_step_and_never_adds_twice(front_end):
    front_end.open(official("video_ltx2_5_t2v"))
    stock = front_end.prompt()
    front_end.page.mouse.click(700, 880, button="right")
    front_end.page.get_by_text("Splitreel: add launcher to this graph").click()
    front_end.page.get_by_text("Added 1 launcher inside").last.wait_for()
    launched = front_end.prompt()
    check_wiring(launched)
    front_end.command("Comfy.Undo")
    assert front_end.prompt() == stock
    front_end.command("Comfy.Redo")
    assert front_end.prompt() == launched

    assert "already" in add_launcher(front_end)
    set_launcher_mode(front_end, 4)
    add_launcher(front_end)
    assert front_end.prompt() == launched


def open_prompt(front_end, prompt):
    front_end.page.evaluate("prompt => app.loadApiJson(prompt, 'test')", prompt)
    return front_end.prompt()


def test_a_renamed_model_is_known_by_its_use_and_another_model_is_left_alone(front_end):
    prompt = without_launchers(twin("LTX-2.5 two-stage image to video"))
    for node in prompt.values():
        node["inputs"] |= {name: "mine.safetensors" for name in ("unet_name", "vae_name") if name in node["inputs"]}
    # Another model paints the first frame.
    picture = {"model": ["90", 0], "positive": ["91", 0], "negative": ["91", 0], "latent_image": ["92", 0]}
    prompt |= {
        "90": {"class_type": "CheckpointLoaderSimple", "inputs": {"ckpt_name": "painter.safetensors"}},
        "91": {"class_type": "CLIPTextEncode", "inputs": {"clip": ["90", 1], "text": "a hill"}},
        "92": {"class_type": "EmptyLatentImage", "inputs": {}},
        "93": {"class_type": "KSampler", "inputs": picture},
        "94": {"class_type": "VAEDecode", "inputs": {"samples": ["93", 0], "vae": ["90", 2]}},
    }
    (preprocess,) = nodes_of(prompt, "LTXVPreprocess").values()
    preprocess["inputs"]["image"] = ["94", 0]
    stock = open_prompt(front_end, prompt)
    add_launcher(front_end)
    launched = front_end.prompt()
    (launcher,) = nodes_of(launched, LAUNCHER).values()
    (expected,) = nodes_of(twin("LTX-2.5 two-stage image to video"), LAUNCHER).values()
    assert launcher["inputs"] == expected["inputs"]
    assert without_launchers(launched) == stock


def test_a_loader_in_a_nested_subgraph_feeds_samplers_outside_it(front_end):
    open_prompt(front_end, without_launchers(twin("LTX-Video text to video")))
    front_end.page.evaluate("""() => {
        const graph = app.rootGraph;
        const { node } = graph.convertToSubgraph(new Set(graph.findNodesByType("CheckpointLoaderSimple")));
        graph.convertToSubgraph(new Set([node]));
    }""")
    stock = front_end.prompt()
    add_launcher(front_end)
    launched = front_end.prompt()
    assert [node_id.count(":") for node_id in nodes_of(launched, LAUNCHER)] == [2]
    check_wiring(launched)
    assert without_launchers(launched) == stock


def test_reroute_points_stay_on_their_wires(front_end):
    stock = open_prompt(front_end, without_launchers(twin("LTX-Video text to video")))
    front_end.page.evaluate("""() => {
        const graph = app.rootGraph;
        graph.createReroute([0, 0], graph.findNodesByType("SamplerCustom")[0].getInputLink(0));
    }""")
    add_launcher(front_end)
    check_wiring(front_end.prompt())
    assert without_launchers(front_end.prompt()) == stock
    origins = front_end.page.evaluate("""() => [...app.rootGraph.reroutes.values()].map(
        (reroute) => app.rootGraph.getNodeById(reroute.origin_id).type)""")
    assert origins == [LAUNCHER]


def test_a_vae_in_another_subgraph_is_reported(front_end):
    open_prompt(front_end, without_launchers(twin("LTX-2.5 text to video")))
    front_end.page.evaluate(
        "() => { app.rootGraph.convertToSubgraph(new Set(app.rootGraph.findNodesByType('VAELoader'))) }"
    )
    assert "“Load video VAE” decodes outside the workers" in add_launcher(front_end)
    (launcher,) = nodes_of(front_end.prompt(), LAUNCHER).values()
    assert "vae" not in launcher["inputs"]


def test_a_pipeline_gains_a_launcher(front_end):
    stock = open_prompt(front_end, without_launchers(twin("MAGI-2 image to video with refiner")))
    add_launcher(front_end)
    launched = front_end.prompt()
    (launcher,) = nodes_of(launched, LAUNCHER)
    assert [node["inputs"]["pipeline"] for node in launched.values() if "pipeline" in node["inputs"]] == [
        [launcher, 0]
    ] * 4
    assert without_launchers(launched) == stock


def test_a_loader_that_workers_cannot_run_is_named(front_end):
    prompt = without_launchers(twin("LTX-Video text to video"))
    (loader,) = nodes_of(prompt, "CheckpointLoaderSimple").values()
    loader.update(class_type="unCLIPCheckpointLoader", _meta={"title": "Odd loader"})
    stock = open_prompt(front_end, prompt)
    assert "cannot load a model with “Odd loader”" in add_launcher(front_end)
    assert front_end.prompt() == stock


def test_a_graph_without_ltx_is_left_alone(front_end):
    front_end.open(template("Set-up check"))
    stock = front_end.prompt()
    assert "No LTX model" in add_launcher(front_end)
    assert front_end.prompt() == stock
