"""What the nodes and the panel say is true of the latest run. SPLITREEL_SCREENSHOTS names a folder for pictures."""

import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from browser.templates import SETUP_CHECK, nodes_of, shrunk, template, twin
from browser.test_panel import button, pool_view, start
from browser.test_templates import run
from browser.test_twins import saved_video
from support.comfy_server import PromptFailed
from support.graphs import LtxGraph, start_sampling
from support.processes import wait_until

pytestmark = pytest.mark.comfyui

SPLIT = {"devices": "cpu:2", "layout": "ulysses"}
REFINER = "MAGI-2 image to video with refiner"


def picture(front_end, name):
    if folder := os.environ.get("SPLITREEL_SCREENSHOTS"):
        front_end.page.screenshot(path=Path(folder, f"{name}.png"))


def show(front_end, graph):
    """Open a graph of the tests, and return the launcher's line."""
    front_end.page.evaluate("prompt => app.loadApiJson(prompt, 'status')", graph.prompt)
    front_end.page.evaluate("""() => {
        app.canvas.ds.scale = 1;
        app.canvas.centerOnNode(app.rootGraph.findNodesByType("SplitreelLauncher")[0]);
    }""")
    return front_end.page.locator(".splitreel-summary")


def sampling(server, before=None, **options):
    graph = LtxGraph("2.5", SPLIT, before, connect=False)
    video = graph.sample(graph.empty(), seed=server.fresh_seed(), **options)[0]
    graph.PreviewImage(images=graph.decode(video))
    return graph


@pytest.mark.release
def test_a_failed_check_replaces_the_verdict_which_survives_a_switch_of_tabs(front_end, server):
    front_end.open(template(SETUP_CHECK), "check")
    verdict = front_end.page.locator(".splitreel-foot")
    front_end.set_widgets("SplitreelSetupCheck", devices="cpu:2")
    server.wait(run(front_end)[1])
    expect(verdict).to_contain_text("PASSED")
    assert verdict.evaluate("line => [getComputedStyle(line).wordBreak, line.scrollHeight <= line.clientHeight]") == [
        "normal",
        True,
    ]
    front_end.command("Comfy.NewBlankWorkflow")
    expect(verdict).to_have_count(0)
    front_end.page.locator(".workflow-tab", has_text="check").click()
    expect(verdict).to_contain_text("PASSED")
    picture(front_end, "passed")
    front_end.set_widgets("SplitreelSetupCheck", devices="all of them")
    with pytest.raises(PromptFailed):
        server.wait(run(front_end)[1])
    expect(verdict).to_have_text(re.compile("^FAILED: devices .* is not understood"))
    picture(front_end, "failed")


def test_a_cancelled_run_and_a_failed_run_say_so(front_end, server):
    line = show(front_end, sampling(server, steps=3000))
    calls = server.pool("cpu:2")["calls"]
    run(front_end)
    wait_until(lambda: server.pool("cpu:2")["calls"] > calls + 2, 120, "sampling starts")
    server.post("/interrupt")
    expect(line).to_have_text("This run was cancelled")
    picture(front_end, "cancelled")

    graph = sampling(server)
    (preview,) = nodes_of(graph.prompt, "PreviewImage").values()
    preview["inputs"]["images"] = graph.make("browser.in_server:fail", preview["inputs"]["images"])[0]
    line = show(front_end, graph)
    with pytest.raises(PromptFailed, match="after the decode"):
        server.wait(run(front_end)[1])
    expect(line).to_have_text("This run failed")


@pytest.mark.release
def test_a_run_that_only_decodes_shows_no_earlier_layout(front_end, server):
    server.run(sampling(server).prompt)
    graph = LtxGraph("2.3", SPLIT)
    graph.PreviewImage(
        images=graph.decode(graph.make("decode.stock_vaes:latent_output", shape=[1, 1, 2, 3], seed=server.fresh_seed()))
    )
    line = show(front_end, graph)
    server.wait(run(front_end)[1])
    expect(line).to_have_text(re.compile(r"^[\d.]+ s on 2 workers · \d+% waiting$"))


def test_stop_asks_while_a_stock_node_runs_and_that_run_starts_no_workers(front_end, server, tmp_path):
    server.run(sampling(server).prompt)
    before = server.pool("cpu:2")
    line = show(
        front_end,
        sampling(server, lambda graph: graph.make("browser.in_server:once", graph.model, file=str(tmp_path / "go"))),
    )
    _, prompt = run(front_end)
    wait_until(lambda: server.get("/splitreel/status")["running"], 60, "the prompt starts")
    button(front_end, "Stop workers").click()
    front_end.page.get_by_role("button", name="Confirm").click()
    expect(pool_view(front_end, "cpu:2").locator(".splitreel-state")).to_have_text(["stopped"])
    (tmp_path / "go").touch()
    with pytest.raises(PromptFailed, match="they were stopped"):
        server.wait(prompt)
    expect(line).to_have_text("The workers were stopped during this run")
    picture(front_end, "stopped")
    after = server.pool("cpu:2")
    assert (after["starts"], after["last_error"]) == (before["starts"], before["last_error"])


@pytest.mark.release
def test_a_stop_is_no_error_an_error_can_be_dismissed_and_an_idle_pool_has_idle_workers(front_end, server):
    prompt, before = start_sampling(server, SPLIT)
    server.post("/splitreel/stop")
    with pytest.raises(PromptFailed, match="they were stopped"):
        server.wait(prompt)
    assert server.pool("cpu:2")["last_error"] == before["last_error"]

    with pytest.raises(PromptFailed):
        server.wait(start(server, "cpu:2", "fail", text="a planted error"))
    pool = server.get("/splitreel/status")["pools"][0]
    assert [each["state"] for each in (pool, *pool["workers"])] == ["idle"] * 3
    error = pool_view(front_end, "cpu:2").locator(".splitreel-error")
    expect(error).to_contain_text("a planted error")
    picture(front_end, "error")
    error.get_by_role("button", name="Dismiss").click()
    expect(error).to_have_count(0)


@pytest.mark.release
def test_the_refiner_template_keeps_a_portrait_video_upright(server):
    prompt = shrunk(twin(REFINER), REFINER)
    for node_id, node in nodes_of(prompt, "SplitreelRefine").items():
        node["inputs"] |= {side: twin(REFINER)[node_id]["inputs"][side] for side in ("width", "height")}
    for node in nodes_of(prompt, "SplitreelSample").values():
        node["inputs"] |= {"width": 32, "height": 64}
    width, height, *_ = saved_video(server, prompt)
    assert height == 2.25 * width


def test_a_wrong_decoder_is_refused_when_queued_and_advice_suits_a_widget(server):
    prompt = shrunk(twin(REFINER), REFINER)
    (decode,), (sample,) = (nodes_of(prompt, name).values() for name in ("SplitreelDecode", "SplitreelSample"))
    decode["inputs"]["decoder"] = "diffusion"
    with pytest.raises(PromptFailed, match="has no .*diffusion.* decoder"):
        server.queue(prompt)
    decode["inputs"]["decoder"], sample["inputs"]["frame_rate"] = "auto", 30
    with pytest.raises(PromptFailed, match="set it to 0 on a node"):
        server.run(prompt)


def test_a_template_is_legible_on_a_small_screen_and_its_arrows_give_sizes_that_ltx_takes(front_end):
    page, size = front_end.page, front_end.page.viewport_size
    page.set_viewport_size({"width": 1280, "height": 800})
    try:
        page.evaluate(
            "workflow => app.loadGraphData(workflow, true, true, 'small', { openSource: 'template' })",
            template("LTX-2.5 pipeline"),
        )
        page.wait_for_function("() => app.canvas.ds.scale >= 0.7 && !app.canvas.low_quality")
        picture(front_end, "small")
    finally:
        page.set_viewport_size(size)
    widths = page.evaluate("""() => {
        const [node] = app.rootGraph.findNodesByType("SplitreelSample");
        const widget = node.widgets.find(({ name }) => name === "width");
        return [1, 2, 3].map(() => (widget.incrementValue({ node, canvas: app.canvas }), widget.value));
    }""")
    assert len(set(widths)) == 3 and not any(width % 32 for width in widths)
