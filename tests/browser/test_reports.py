"""Each tab shows the report of its own latest run, wherever its launcher is, and the command mends what it says."""

import json
import re

import pytest
from playwright.sync_api import expect
from prompts.graphs import bypass_lora

from browser.templates import nodes_of, shrunk, template, twin, without_launchers
from browser.test_add_launcher import LAUNCHER, TEMPLATES, add_launcher, open_prompt, set_launcher_mode
from browser.test_panel import button, pool_view, start
from browser.test_status import SPLIT, picture, sampling, show
from browser.test_templates import run
from support.comfy_server import PromptFailed
from support.graphs import Graph, LtxGraph
from support.processes import wait_until

pytestmark = pytest.mark.comfyui

WORKED = re.compile(r"^[\d.]+ s on 2 workers")


def into_subgraph(front_end, *types):
    front_end.page.evaluate(
        """types => {
            const inner = types.flatMap((type) => app.rootGraph.findNodesByType(type));
            const { node } = app.rootGraph.convertToSubgraph(new Set(inner));
            app.canvas.centerOnNode(node);
        }""",
        types,
    )


def expect_badges(front_end, *texts):
    """On the nodes at the top level."""
    front_end.page.wait_for_function(
        """texts => String(app.rootGraph.nodes.flatMap(({ badges }) => badges)
            .map((badge) => (badge.call?.() ?? badge).text)
            .filter((text) => text.startsWith("Splitreel: "))) === String(texts)""",
        arg=[f"Splitreel: {text}" for text in texts],
    )


def test_the_foot_follows_each_run_of_its_own_tab(front_end, server, tmp_path):
    page, go = front_end.page, tmp_path / "go"
    line = show(
        front_end, sampling(server, lambda graph: graph.make("browser.in_server:once", graph.model, file=str(go)))
    )
    foot, panel = page.locator(".splitreel-foot"), front_end.show_panel()
    _, prompt_id = run(front_end)
    expect(line).to_have_text("Running…")
    go.touch()
    server.wait(prompt_id)
    expect(line).to_have_text(WORKED)
    expect(foot).to_contain_text(re.compile(r"s in all: sampling [\d.]+, decode [\d.]+, other [\d.]+"))
    expect(panel.locator(".splitreel-run")).to_contain_text(
        re.compile(r"split over 2 workers.*sampling[\d.]+ s2 workers")
    )
    picture(front_end, "split")

    workflow = page.evaluate("() => app.rootGraph.serialize()")
    page.evaluate("workflow => app.loadGraphData(workflow, true, true, 'a fresh copy')", workflow)
    expect(line).to_have_text("Not run yet")
    page.locator(".workflow-tab", has_text="status").last.click()
    expect(line).to_have_text(WORKED)

    front_end.set_widgets(LAUNCHER, devices="cpu;2")
    page.get_by_test_id("queue-button").click()
    expect(foot).to_have_text(re.compile('^devices "cpu;2" is not understood.*This run was refused$'))
    assert foot.evaluate("foot => foot.scrollHeight <= foot.clientHeight")
    picture(front_end, "refused")

    set_launcher_mode(front_end, 4)
    server.wait(run(front_end)[1])
    expect(line).to_have_text("Not used in the last run")


@pytest.mark.release
def test_a_subgraph_is_marked_with_what_became_of_its_launcher(front_end, server):
    show(front_end, sampling(server, bypass_lora))
    into_subgraph(front_end, LAUNCHER, "LoraLoaderBypassModelOnly")
    for _ in range(2):  # the second is answered from ComfyUI's cache
        server.wait(run(front_end)[1])
        expect_badges(front_end, "ran unsplit")
        expect(front_end.show_panel().locator(".splitreel-warning")).to_contain_text('"Load LoRA (Bypass')
    expect(front_end.page.locator(".p-toast").get_by_text("Sampling runs unsplit")).to_have_count(1)
    picture(front_end, "subgraph")
    front_end.close_toasts()
    front_end.page.evaluate(
        """() => { const { subgraph } = app.rootGraph.nodes.find((node) => node.subgraph);
            subgraph.findNodesByType("LoraLoaderBypassModelOnly")[0].mode = 4; }"""
    )
    server.wait(run(front_end)[1])
    expect_badges(front_end, "split over 2 workers")
    expect(front_end.show_panel().locator(".splitreel-run")).not_to_contain_text("unsplit")


@pytest.mark.release
def test_the_notice_of_an_automatic_launcher_waits_for_its_tab_and_a_bypassed_launcher_stays_so(
    front_end, server, tmp_path
):
    page, go = front_end.page, tmp_path / "go"
    graph = LtxGraph("2.5", None, bypass_lora, connect=False)
    video = graph.sample(graph.empty(), seed=server.fresh_seed())[0]
    graph.keep(graph.make("browser.in_server:once", video, file=str(go)), "never compared")
    page.evaluate("prompt => app.loadApiJson(prompt, 'automatic')", graph.prompt)
    front_end.setting("Splitreel.AutoLaunch", True)
    try:
        _, prompt_id = run(front_end)
        front_end.command("Comfy.NewBlankWorkflow")
        go.touch()
        server.wait(prompt_id)
        toast = page.locator(".p-toast").get_by_text("Sampling runs unsplit")
        expect(front_end.show_panel().locator(".splitreel-run")).to_contain_text("ran unsplit")
        expect(toast).to_have_count(0)
        page.locator(".workflow-tab", has_text="automatic").click()
        expect(toast).to_be_visible()
        expect_badges(front_end, "ran unsplit")
        front_end.close_toasts()

        show(front_end, sampling(server))
        set_launcher_mode(front_end, 4)
        sent, prompt_id = run(front_end)
        server.wait(prompt_id)
        assert not nodes_of(sent, LAUNCHER)
    finally:
        front_end.setting("Splitreel.AutoLaunch", False)


def test_a_wrong_frame_count_is_refused_when_queued(server):
    for name, advice in [("LTX-2.5 pipeline", "Use 9 or 17"), ("MAGI-2 text to video", "Use 9 or 13")]:
        prompt = shrunk(twin(name), name)
        for node in nodes_of(prompt, "SplitreelSample").values():
            node["inputs"]["frames"] = 10
        with pytest.raises(PromptFailed, match=f"frames is 10, but must be .* {advice}"):
            server.queue(prompt)


HOLDERS = {
    "its own widget": "",
    "a Primitive node": """
        const primitive = LiteGraph.createNode("PrimitiveNode");
        graph.add(primitive);
        primitive.connect(0, launcher, slot);""",
    "a String node": """
        const text = LiteGraph.createNode("PrimitiveString");
        graph.add(text);
        text.widgets[0].value = "0,1,2";
        text.connect(0, launcher, slot);""",
    "a subgraph's widget": """
        const { subgraph, node } = graph.convertToSubgraph(new Set([launcher]));
        const [inner] = subgraph.nodes;
        subgraph.addInput("devices", "STRING").connect(inner.inputs[slot], inner);
        node.widgets.find(({ name }) => name === "devices").value = "0,1,2";
        inner.widgets.find(({ name }) => name === "devices").value = "cpu:2";""",
}


@pytest.mark.release_except("Primitive", "subgraph")
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_friends_devices_and_kernel_are_mended_wherever_they_are_held(front_end, holder):
    open_prompt(front_end, twin("LTX-Video text to video"))
    front_end.set_widgets(LAUNCHER, devices="0,1,2", kernel="flash3")
    front_end.page.evaluate(f"""() => {{
        const graph = app.rootGraph, [launcher] = graph.findNodesByType("{LAUNCHER}");
        const slot = launcher.findInputSlot("devices");
        {HOLDERS[holder]}
    }}""")
    assert "0,1,2" in json.dumps(front_end.prompt())
    assert "Mended 1 launcher" in add_launcher(front_end)
    assert not re.search("0,1,2|flash3", json.dumps(front_end.prompt()))
    assert "already" in add_launcher(front_end)


def official(name):
    return json.loads(next(path for path in TEMPLATES if path.stem == name).read_bytes())


def test_a_reopened_export_gains_launchers_with_titles_once_for_a_double_click_and_in_view(front_end):
    front_end.open(official("video_wan2_2_14B_t2v"))
    stock = open_prompt(front_end, front_end.prompt())
    assert any(":" in node_id for node_id in stock)
    front_end.show_panel()
    front_end.page.evaluate("() => { app.canvas.ds.scale = 1; app.canvas.ds.offset = [-20000, 0]; }")
    button(front_end, "Add launcher").dblclick()
    front_end.page.get_by_text("Added 2 launchers").wait_for()
    launched = front_end.prompt()
    titles = sorted(node["_meta"]["title"] for node in nodes_of(launched, LAUNCHER).values())
    assert titles == ["Splitreel Launcher (high)", "Splitreel Launcher (low)"] and without_launchers(launched) == stock
    expect(front_end.page.locator(".splitreel-foot").first).to_be_in_viewport(ratio=1)
    picture(front_end, "added")
    assert leftmost(front_end, f"app.rootGraph.findNodesByType('{LAUNCHER}').slice(0, 1)") > panels_edge(front_end)


def leftmost(front_end, nodes):
    code = f"() => Math.min(...{nodes}.map(({{ pos }}) => app.canvasPosToClientPos(pos)[0]))"
    return front_end.page.evaluate(code)


def panels_edge(front_end):
    box = front_end.show_panel().bounding_box()
    return box["x"] + box["width"]


def test_a_template_opens_beside_the_panel(front_end):
    edge = panels_edge(front_end)
    front_end.page.evaluate(
        "workflow => app.loadGraphData(workflow, true, true, 'beside', { openSource: 'template' })",
        template("LTX-2.5 text to video"),
    )
    wait_until(lambda: leftmost(front_end, "app.rootGraph.nodes") > edge, 20, "the template moves clear")
    picture(front_end, "template")


def test_a_fine_tune_of_any_name_gains_its_launcher(front_end):
    front_end.open(official("text_to_video_wan"))
    front_end.set_widgets("UNETLoader", unet_name="my_fine_tune.safetensors")
    assert add_launcher(front_end).startswith("Added 1 launcher")


@pytest.mark.release
def test_the_panel_keeps_its_elements_stays_busy_between_calls_and_remembers_a_dismissal(front_end, server, tmp_path):
    with pytest.raises(PromptFailed):
        server.wait(start(server, "cpu:2", "fail", text="an error to copy"))
    view, page = pool_view(front_end, "cpu:2"), front_end.page
    error = view.locator(".splitreel-error")
    expect(error).to_contain_text("an error to copy")
    error.locator("p").select_text()
    graph = LtxGraph("2.5", SPLIT, connect=False)
    video = graph.sample(graph.empty(), seed=server.fresh_seed())[0]
    graph.keep(graph.make("browser.in_server:once", video, file=str(tmp_path / "go")), "never compared")
    prompt_id = server.queue(graph.prompt)
    expect(page.locator(".splitreel-run")).to_contain_text(re.compile("This run.*sampling"))  # which has ended
    expect(view.locator(".splitreel-state")).to_have_text(["busy", "waiting", "waiting"])
    (tmp_path / "go").touch()
    server.wait(prompt_id)
    expect(view.locator(".splitreel-state")).to_have_text(["idle"] * 3)
    assert "an error to copy" in page.evaluate("() => getSelection().toString()")

    error.get_by_role("button", name="Dismiss").click()
    front_end.load()
    expect(pool_view(front_end, "cpu:2").locator(".splitreel-worker")).to_have_count(2)
    expect(error).to_have_count(0)


def test_stop_reaches_a_set_up_check_whose_workers_have_not_started(front_end, server, tmp_path):
    server.post("/splitreel/stop")
    starts = server.pool("cpu:2")["starts"]
    graph = Graph()
    devices = graph.make("browser.in_server:once", graph.PrimitiveString(value="cpu:2"), file=str(tmp_path / "go"))
    graph.SplitreelSetupCheck(devices=devices)
    prompt_id = server.queue(graph.prompt)
    button(front_end, "Stop workers").click()
    with front_end.page.expect_response("**/splitreel/stop"):
        front_end.page.get_by_role("button", name="Confirm").click()
    (tmp_path / "go").touch()
    with pytest.raises(PromptFailed, match="they were stopped"):
        server.wait(prompt_id)
    assert server.pool("cpu:2")["starts"] == starts
