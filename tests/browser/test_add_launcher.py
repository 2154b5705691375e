"""The add-launcher command, on ComfyUI's own LTX and Wan templates and on graphs made to mislead it."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from browser.templates import nodes_of, template, twin, without_launchers
from splitreel.cli.main import main
from splitreel.comfyui.shared.installation import find_installation
from splitreel.prompts.findings import check
from splitreel.prompts.rewiring import rewire

pytestmark = pytest.mark.comfyui

LAUNCHER = "SplitreelLauncher"


def makes_ltx_video(path):
    """Other models' templates borrow LTX helper nodes, such as LTXVSeparateAVLatent, but never its conditioning."""
    return re.search(rb'"type":\s*"LTXVConditioning"', path.read_bytes()) is not None


def official_templates():
    """Every template in ComfyUI's environment."""
    if (installation := find_installation()) is None:
        return []
    code = "import comfyui_workflow_templates_json as package; print(package.__path__[0])"
    folder = Path(subprocess.check_output([installation.python, "-I", "-c", code], text=True, timeout=60).strip())
    return sorted(folder.glob("templates/*.json"))


def makes_wan_video(path):
    """Wan's text encoder has a type of its own, and no other model uses it."""
    return re.search(rb'"umt5[^"]*",\s*"wan"', path.read_bytes()) is not None


TEMPLATES = official_templates()
OFFICIAL = list(filter(makes_ltx_video, TEMPLATES))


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


def wiring(prompt):
    """`prompt` with each launcher named by what it is fed, and not by its id."""
    names = {
        node_id: json.dumps(node["inputs"], sort_keys=True) for node_id, node in nodes_of(prompt, LAUNCHER).items()
    }

    def renamed(value):
        return [names.get(value[0], value[0]), value[1]] if isinstance(value, list) and len(value) == 2 else value

    return {
        names.get(node_id, node_id): {name: renamed(value) for name, value in node["inputs"].items()}
        for node_id, node in prompt.items()
    }


def queued_with_the_setting(front_end):
    """The prompt that the browser sends. It never reaches the server, which lacks the models."""
    front_end.setting("Splitreel.AutoLaunch", True)
    front_end.page.route("**/api/prompt", lambda route: route.fulfill(json={"prompt_id": "none", "node_errors": {}}))
    try:
        with front_end.page.expect_request(
            lambda request: request.method == "POST" and "api/prompt" in request.url
        ) as sent:
            front_end.page.evaluate("async () => { await app.api.queuePrompt(0, await app.graphToPrompt()) }")
        return sent.value.post_data_json["prompt"]
    finally:
        front_end.page.unroute("**/api/prompt")
        front_end.setting("Splitreel.AutoLaunch", False)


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
        assert all(is_ltx(prompt[launcher["inputs"][name][0]]) for name in launcher["inputs"].keys() & {"model", "vae"})
    conditionings = nodes_of(prompt, "LTXVConditioning").values()
    for text in filter(
        lambda node: "clip" in node["inputs"], (prompt[n["inputs"]["positive"][0]] for n in conditionings)
    ):
        assert origin(prompt, text, "clip")["class_type"] == LAUNCHER
    for node in prompt.values():
        if "audio_vae" in node["inputs"]:
            assert prompt[node["inputs"]["audio_vae"][0]]["class_type"] != LAUNCHER


def test_a_template_that_only_borrows_an_ltx_helper_node_is_not_taken_for_an_ltx_graph(tmp_path):
    path = tmp_path / "another_model.json"
    path.write_text(json.dumps({"nodes": [{"type": "UNETLoader"}, {"type": "LTXVSeparateAVLatent"}]}))
    assert not makes_ltx_video(path)


def test_the_official_templates_are_found():
    assert sum(path.stem.startswith("video_minimax_h3") for path in TEMPLATES) >= 3
    assert {"ltxv_text_to_video", "video_ltx2_t2v", "video_ltx2_3_i2v", "video_ltx2_5_t2v"} <= {
        p.stem for p in OFFICIAL
    }


@pytest.mark.parametrize("path", OFFICIAL, ids=lambda path: path.stem)
@pytest.mark.release_except("ltxv_text", "ltx2_3_ic_lora", "ltx2_5")
def test_an_official_template_gains_the_same_launchers_in_all_three_ways_and_nothing_else(front_end, path, tmp_path):
    front_end.open(json.loads(path.read_bytes()))
    stock, automatic = front_end.prompt(), queued_with_the_setting(front_end)
    assert front_end.prompt() == stock
    assert add_launcher(front_end).startswith("Added")
    launched = front_end.prompt()
    check_wiring(launched)
    assert without_launchers(launched) == stock
    set_launcher_mode(front_end, 4)
    assert front_end.prompt() == stock

    (tmp_path / "stock.json").write_text(json.dumps(stock))
    assert main(["convert", str(tmp_path / "stock.json"), "--output", str(tmp_path / "converted.json")]) == 0
    assert wiring(json.loads((tmp_path / "converted.json").read_text())) == wiring(launched)
    assert wiring(automatic) == wiring(launched)


WAN_UNSPLIT = ("video_causal_forcing_i2v", "video_wan_animate2", "video_wan2_1_infinitetalk")


@pytest.mark.parametrize("path", list(filter(makes_wan_video, TEMPLATES)), ids=lambda path: path.stem)
@pytest.mark.release_except("text_to_video_wan", "14B_t2v", "5B_ti2v", "infinitetalk")
def test_an_official_wan_template_gains_a_launcher_for_each_model(front_end, path):
    front_end.open(json.loads(path.read_bytes()))
    stock = front_end.prompt()
    assert "Added" in add_launcher(front_end)
    launched = front_end.prompt()
    assert without_launchers(launched) == stock
    for use in (node for node in launched.values() if {"model", "positive"} <= node["inputs"].keys()):
        assert is_launched(launched, use["inputs"]["model"])
    verdicts = {finding.verdict for finding in check(launched)}
    assert verdicts - {"launched"} == ({"unsplit"} if path.stem.startswith(WAN_UNSPLIT) else set())
    rewire(stock)
    assert wiring(stock) == wiring(launched)


@pytest.mark.parametrize(
    "path", [path for path in TEMPLATES if path.stem.startswith("video_minimax_h3")], ids=lambda path: path.stem
)
def test_an_official_h3_template_gains_one_launcher_in_all_three_ways(front_end, path, tmp_path):
    front_end.open(json.loads(path.read_bytes()))
    stock, automatic, file = front_end.prompt(), queued_with_the_setting(front_end), tmp_path / "prompt.json"
    assert add_launcher(front_end).startswith("Added 1 launcher")
    launched = front_end.prompt()
    ((launcher_id, launcher),) = nodes_of(launched, LAUNCHER).items()
    (guider,), (decode,), (sound,) = (
        nodes_of(launched, name).values() for name in ("BasicGuider", "VAEDecode", "VAEDecodeAudio")
    )
    conditioning = launched[guider["inputs"]["conditioning"][0]]
    assert is_launched(launched, guider["inputs"]["model"])
    assert decode["inputs"]["vae"] == conditioning["inputs"]["vae"] == [launcher_id, 1]
    assert conditioning["inputs"]["clip"] == [launcher_id, 2]
    assert "video" in launched[launcher["inputs"]["vae"][0]]["inputs"]["vae_name"]
    assert launched[sound["inputs"]["vae"][0]]["class_type"] == "VAELoader"
    assert without_launchers(launched) == stock

    file.write_text(json.dumps(stock))
    assert [main([*words, str(file)]) for words in (["check"], ["convert", "--output", str(file)], ["check"])] == [
        1,
        0,
        0,
    ]
    assert wiring(json.loads(file.read_text())) == wiring(launched) == wiring(automatic)


def is_launched(prompt, link):
    """Whether every way that a model takes to `link` leads through a launcher."""
    node = prompt[link[0]]
    ways = [value for name, value in node["inputs"].items() if name in ("model", "on_true", "on_false")]
    return node["class_type"] == LAUNCHER or (bool(ways) and all(is_launched(prompt, way) for way in ways))


def test_it_is_one_undoable_step_and_never_adds_twice(front_end):
    front_end.open(official("video_ltx2_5_t2v"))
    stock = front_end.prompt()
    front_end.page.mouse.click(700, 880, button="right")
    front_end.page.get_by_text("Splitreel: add launcher to this graph").click()
    front_end.page.wait_for_function(
        "type => [...app.rootGraph.subgraphs.values()].some(graph => graph.findNodesByType(type).length)", arg=LAUNCHER
    )
    front_end.page.get_by_text("Added 1 launcher inside").last.wait_for()
    launched = front_end.prompt()
    check_wiring(launched)
    front_end.command("Comfy.Undo")
    assert front_end.prompt() == stock
    front_end.command("Comfy.Redo")
    assert front_end.prompt() == launched

    assert "already" in add_launcher(front_end)
    for mode in (4, 2):  # bypassed, and muted
        set_launcher_mode(front_end, mode)
        assert add_launcher(front_end).startswith("Mended 1 launcher")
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
    assert launcher["inputs"] | expected["inputs"] == launcher["inputs"]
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
    assert sorted(node_id.count(":") for node_id in nodes_of(launched, LAUNCHER)) == [0, 2]  # the first for the text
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


def test_a_vae_in_another_subgraph_gets_a_launcher_of_its_own(front_end):
    open_prompt(front_end, without_launchers(twin("LTX-2.5 text to video")))
    front_end.page.evaluate(
        "() => { app.rootGraph.convertToSubgraph(new Set(app.rootGraph.findNodesByType('VAELoader'))) }"
    )
    assert add_launcher(front_end).startswith("Added 2 launchers")
    assert {finding.verdict for finding in check(front_end.prompt())} == {"launched"}


def test_a_launcher_that_is_bypassed_behind_a_lora_is_woken_and_a_friends_devices_are_reset(front_end):
    prompt = twin("LTX-2.5 text to video")
    (launcher,) = nodes_of(prompt, LAUNCHER).values()
    rewire(prompt)
    prompt["90"] = {"class_type": "LoraLoaderModelOnly", "inputs": {"model": launcher["inputs"]["model"]}}
    launcher["inputs"]["model"] = ["90", 0]
    expected = open_prompt(front_end, prompt)
    front_end.set_widgets(LAUNCHER, devices="0,1,2,3,4,5,6,7")
    set_launcher_mode(front_end, 4)
    assert "is now auto" in add_launcher(front_end)
    assert front_end.prompt() == expected


def test_a_new_launcher_keeps_out_of_another_group(front_end):
    open_prompt(front_end, without_launchers(twin("LTX-Video text to video")))
    is_inside = front_end.page.evaluate("""async () => {
        const graph = app.rootGraph;
        const [loader] = graph.findNodesByType("CheckpointLoaderSimple");
        loader.pos = [-4000, 0];
        const group = new LiteGraph.LGraphGroup("Another branch");
        graph.add(group);
        group.pos = [loader.pos[0] + loader.size[0] + 10, -500];
        group.size = [1200, 1200];
        await app.extensionManager.command.execute("Splitreel.AddLauncher");
        const [{ pos, size }] = graph.findNodesByType("SplitreelLauncher");
        return [0, 1].every((axis) => pos[axis] + size[axis] > group.pos[axis] && pos[axis] < group.pos[axis] + 1200);
    }""")
    assert not is_inside


def test_a_pipeline_gains_a_launcher(front_end):
    stock = open_prompt(front_end, without_launchers(twin("MAGI-2 image to video with refiner")))
    add_launcher(front_end)
    launched = front_end.prompt()
    (launcher,) = nodes_of(launched, LAUNCHER)
    assert [node["inputs"]["pipeline"] for node in launched.values() if "pipeline" in node["inputs"]] == [
        [launcher, 0]
    ] * 4
    assert without_launchers(launched) == stock


def test_a_missing_pack_is_named_as_text_and_nothing_is_added(front_end):
    workflow, title = template("LTX-Video text to video"), '<img src="x" onerror="document.title=1">'
    (loader,) = [node for node in workflow["nodes"] if node["type"] == "CheckpointLoaderSimple"]
    loader.update(type="LoaderOfAMissingPack", title=title)
    front_end.open(workflow)
    stock = front_end.prompt()
    assert "is not installed" in add_launcher(front_end)
    expect(front_end.page.get_by_text(f'"{title}"').last).to_be_visible()
    assert front_end.prompt() == stock


def test_a_graph_without_ltx_is_left_alone(front_end):
    front_end.open(template("Set-up check"))
    stock = front_end.prompt()
    assert "MiniMax H3 or Wan model" in add_launcher(front_end)
    assert front_end.prompt() == stock
