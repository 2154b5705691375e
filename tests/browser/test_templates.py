"""Our templates in the real front end: opening, running, saving and loading."""

import io
import itertools
import json
import re
from urllib.parse import quote, urlencode

import av
import pytest
from PIL import Image
from playwright.sync_api import expect

from browser.front_end import PACK_NAME
from browser.templates import FOLDER, NAMES, SETUP_CHECK, nodes_of, shrunk, template, twin

pytestmark = pytest.mark.comfyui

LAUNCHER = "SplitreelLauncher"
TITLE_HEIGHT = 30


def test_comfyui_lists_each_template_once_with_a_thumbnail_and_a_twin(server):
    assert len(NAMES) == 10
    assert sorted(server.get("/workflow_templates")[PACK_NAME]) == NAMES
    assert sorted(path.stem for path in (FOLDER / "api").iterdir()) == NAMES
    for name in NAMES:
        # A folder named examples/ at the pack's root would be served here in place of workflows/.
        assert server.get(f"/api/workflow_templates/{PACK_NAME}/{quote(name)}.json") == template(name)
        thumbnail = Image.open(io.BytesIO(server.get(f"/api/workflow_templates/{PACK_NAME}/{quote(name)}.jpg")))
        assert thumbnail.format == "JPEG" and thumbnail.width == thumbnail.height


@pytest.mark.parametrize("name", NAMES)
def test_a_template_opens_tidily_and_matches_its_twin(front_end, name):
    front_end.open(template(name), name)
    assert front_end.prompt() == twin(name), "export the twin again with File > Export (API)"
    nodes = front_end.page.evaluate("""() => app.rootGraph.nodes.map((node) => ({
        title: node.title,
        known: node.type in LiteGraph.registered_node_types,
        box: [...node.pos, node.size[0], node.flags.collapsed ? 0 : node.size[1]],
    }))""")
    assert len(nodes) == len(template(name)["nodes"]) and all(node["known"] for node in nodes)
    for a, b in itertools.combinations(nodes, 2):
        (ax, ay, aw, ah), (bx, by, bw, bh) = a["box"], b["box"]
        apart = ax + aw <= bx or bx + bw <= ax or ay + ah <= by - TITLE_HEIGHT or by + bh <= ay - TITLE_HEIGHT
        assert apart, f"{a['title']} overlaps {b['title']}"


@pytest.mark.parametrize("name", NAMES)
def test_a_template_suits_any_machine_and_says_where_its_models_are(name):
    nodes = template(name)["nodes"]
    (note,) = [node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote"]
    for node in nodes:
        hints = {hint["name"]: hint for hint in node["properties"].get("models", [])}
        assert hints.keys() == {v for v in node.get("widgets_values") or [] if str(v).endswith(".safetensors")}
        for file, hint in hints.items():
            assert hint["url"].endswith(f"/{file}") and f"({hint['url']}) in *models/{hint['directory']}*" in note
        if node["type"] == "SplitreelLoadPipeline":
            assert f"models/diffusers/{node['widgets_values'][0]}" in note
    ours = [node for node in nodes if node["type"] in (LAUNCHER, "SplitreelSetupCheck")]
    assert ours and all(set(node["widgets_values"]) <= {"auto", "unsplit"} for node in ours)


def run(front_end):
    """Press Run, and return the prompt that was sent and its id."""
    with front_end.page.expect_response("**/api/prompt") as sent:
        front_end.page.get_by_test_id("queue-button").click()
    return sent.value.request.post_data_json["prompt"], sent.value.json()["prompt_id"]


def test_the_set_up_check_runs_from_the_template_browser(front_end, server):
    page = front_end.page
    front_end.command("Comfy.NewBlankWorkflow")
    front_end.command("Comfy.BrowseTemplates")
    page.get_by_role("dialog").get_by_text(PACK_NAME).first.click()
    page.get_by_role("dialog").get_by_text(SETUP_CHECK).first.click()
    page.wait_for_function("() => app.rootGraph.findNodesByType('SplitreelSetupCheck').length")
    front_end.set_widgets("SplitreelSetupCheck", devices="cpu:2")
    prompt, prompt_id = run(front_end)
    assert prompt == shrunk(twin(SETUP_CHECK), SETUP_CHECK)
    (save,) = nodes_of(prompt, "SaveVideo")
    (file,) = server.wait(prompt_id)[save]["images"]
    for words in ("PASSED: the workers made the same video", "Workers: 2 on cpu:2"):
        expect(page.locator(".splitreel-foot")).to_contain_text(words)
    expect(page.locator(f'video[src*="{file["filename"]}"]').first).to_be_visible()
    with av.open(io.BytesIO(server.get(f"/view?{urlencode(file)}"))) as video:
        assert video.streams.video[0].frames > 1 and video.streams.audio


@pytest.mark.release
def test_a_saved_workflow_comes_back_with_its_values(front_end, server):
    page = front_end.page
    front_end.open(template("MAGI-2 image to video with refiner"), "mine")
    changes = {
        LAUNCHER: {"devices": "0, 2", "weights": "shard", "layout": "ring", "kernel": "reference", "fallback": "error"},
        "SplitreelEncodePrompt": {"text": '{"a": "早上"}\nsecond line', "negative": "blur"},
        "SplitreelSample": {"seed": 77, "width": 448, "frames": 9, "audio_guidance": 2.5, "lora_strength": 0.5},
        "SplitreelRefine": {"height": 544, "steps": 3},
        "SplitreelDecode": {"decoder": "conv"},
    }
    for node_type, values in changes.items():
        front_end.set_widgets(node_type, **values)
    before = front_end.prompt()
    page.evaluate("() => { app.extensionManager.command.execute('Comfy.SaveWorkflowAs') }")
    page.get_by_role("dialog").get_by_role("textbox").fill("kept")
    with page.expect_response(lambda response: response.request.method == "POST" and "kept.json" in response.url):
        page.keyboard.press("Enter")
    saved = json.loads((server.base / "user/default/workflows/kept.json").read_bytes())
    assert [node["widgets_values"] for node in saved["nodes"] if node["type"] == LAUNCHER] == [
        list(changes[LAUNCHER].values())
    ]

    front_end.load()
    page.get_by_role("button", name=re.compile("^Workflows")).first.click()
    page.get_by_text("kept", exact=True).last.click()
    page.wait_for_function("() => app.rootGraph.findNodesByType('SplitreelRefine').length")
    after = front_end.prompt()
    assert after == before
    for node_type, values in changes.items():
        (node,) = nodes_of(after, node_type).values()
        assert node["inputs"] | values == node["inputs"]


def test_the_launcher_sums_up_each_run_even_when_it_is_cached(front_end, server):
    name = "LTX-Video text to video"
    prompt = shrunk(twin(name), name, layout="ulysses")
    for unused in nodes_of(prompt, "CLIPLoader"):
        del prompt[unused]
    front_end.page.evaluate("prompt => app.loadApiJson(prompt, 'summary')", prompt)
    front_end.set_widgets("SamplerCustom", noise_seed=server.fresh_seed(), control_after_generate="fixed")
    front_end.set_widgets("TestText", control_after_generate="fixed")
    # Inside a subgraph, where the official templates have it.
    front_end.page.evaluate("""() => {
        const launchers = new Set(app.rootGraph.findNodesByType("SplitreelLauncher"));
        const { subgraph } = app.rootGraph.convertToSubgraph(launchers);
        app.canvas.setGraph(subgraph);
    }""")
    front_end.command("Comfy.Canvas.FitView")
    line, worked = (
        front_end.page.locator(".splitreel-summary"),
        re.compile(r"^[\d.]+ s on 2 workers · \d+% waiting · ulysses=2.* · replicate$"),
    )
    expect(line).to_have_text("Not run yet")
    server.wait(run(front_end)[1])
    expect(line).to_have_text(worked)
    server.wait(run(front_end)[1])
    expect(line).to_have_text("No work reached the workers in this run")

    front_end.set_widgets("SamplerCustom", noise_seed=server.fresh_seed())
    sent, prompt_id = run(front_end)
    server.wait(prompt_id)
    (launcher,) = nodes_of(sent, LAUNCHER)
    assert (
        launcher
        in dict(server.get(f"/history/{prompt_id}")[prompt_id]["status"]["messages"])["execution_cached"]["nodes"]
    )
    expect(line).to_have_text(worked)
    assert sent[launcher]["inputs"].keys() == {"model", "vae", "devices", "weights", "layout", "kernel", "fallback"}
    front_end.command("Comfy.Graph.ExitSubgraph")
