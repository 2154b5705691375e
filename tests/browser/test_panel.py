"""The sidebar panel and its routes, with real workers. Stopping ends every pool, so these tests come early."""

import json
import os
import re
import socket
import subprocess
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect

from splitreel.comfyui.shared.installation import find_installation
from support.comfy_server import PACK, PromptFailed

pytestmark = pytest.mark.comfyui


def start(server, devices, method, nonce="", **arguments):
    arguments = json.dumps({"devices": devices, "method": method, **arguments})
    inputs = {"function": "browser.in_server:work", "arguments": arguments, "nonce": str(nonce)}
    return server.queue({"1": {"class_type": "TestCall", "inputs": inputs}})


def pool_view(front_end, devices):
    return front_end.show_panel().locator(f'[data-devices="{devices}"]')


def button(front_end, name):
    return front_end.show_panel().get_by_role("button", name=name)


def test_workers_go_busy_and_idle(front_end, server, tmp_path):
    view = pool_view(front_end, "cpu:2")
    states = view.locator(".splitreel-worker .splitreel-state")
    prompt = start(server, "cpu:2", "hold", until=str(tmp_path / "go"))
    expect(states).to_have_text(["waiting", "busy"])
    expect(view.locator(".splitreel-worker").first).to_contain_text(re.compile(r"GB[6-9]\d% waiting"))
    expect(view.locator(".splitreel-worker").last).to_contain_text(re.compile(r"\d+ MB of [\d.]+ GB1?\d% waiting"))
    expect(button(front_end, "Free memory")).to_be_disabled()
    # The job cannot end before the file exists, so neither route has waited for it.
    assert server.get("/splitreel/status")["pools"][0]["state"] == "busy"
    assert server.post("/splitreel/free")["pools"][0]["state"] == "busy"
    (tmp_path / "go").touch()
    server.wait(prompt)
    expect(states).to_have_text(["idle", "idle"])

    # What the events have added up to is what the route holds.
    bars = view.locator(".splitreel-worker").first.locator("path.splitreel-waiting").get_attribute("d")
    assert bars.count("M") == pytest.approx(
        len(server.get("/splitreel/status")["pools"][0]["workers"][0]["timeline"]), abs=2
    )
    expect(view.locator("dl")).to_contain_text("<i>ring</i> on 2 workersas <b>asked</b>")
    expect(view.locator("dl")).to_contain_text(re.compile(r"kernel\w+.*linkshared memory.*B/s"))


def test_an_error_is_shown_as_text(front_end, server):
    text = 'cannot read <img src="x" onerror="document.title=1">.safetensors'
    with pytest.raises(PromptFailed):
        server.wait(start(server, "cpu:2", "fail", text=text))
    error = pool_view(front_end, "cpu:2").locator(".splitreel-error")
    expect(error).to_contain_text(text)
    assert error.locator("img").count() == 0


def test_the_buttons_free_memory_and_stop_the_workers(front_end, server, tmp_path):
    view = pool_view(front_end, "cpu:2")
    server.wait(start(server, "cpu:2", "hold", until=str(tmp_path)))
    workers = [psutil.Process(worker["pid"]) for worker in server.pool("cpu:2")["workers"]]
    expect(view).to_contain_text(re.compile(r"\d loaded"))
    button(front_end, "Free memory").click()
    expect(view).to_contain_text("none loaded")
    assert server.pool("cpu:2")["models"] == 0 and all(worker.is_running() for worker in workers)

    button(front_end, "Stop workers").click()
    expect(view.locator(".splitreel-state")).to_have_text(["stopped"])
    expect(button(front_end, "Stop workers")).to_be_disabled()
    assert psutil.wait_procs(workers, timeout=10)[1] == []


def test_the_speeds_are_measured_again_on_request(front_end, server, tmp_path):
    def speeds_after_a_job():
        server.wait(start(server, "cpu:2", "hold", until=str(tmp_path), nonce=server.fresh_seed()))
        return server.pool("cpu:2")["bandwidth"]

    kept = speeds_after_a_job()
    assert speeds_after_a_job() == kept
    button(front_end, "Measure again").click()
    front_end.page.get_by_text("The next run measures the devices again").wait_for()
    assert speeds_after_a_job() != kept


@contextmanager
def cluster(server, folder):
    """Names a cluster on loopback, and gives the function that starts its second host."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    file = server.base / "user/splitreel/clusters.json"
    file.parent.mkdir(exist_ok=True)
    home = {"address": "127.0.0.1", "port": port, "devices": "cpu", "hosts": {"attic": 1}}
    file.write_text(json.dumps({"version": 1, "clusters": {"home": home}}))
    (folder / "splitreel").symlink_to(PACK)  # hosts must agree on torch, so this one runs on ComfyUI's Python too
    command = [
        find_installation().python,
        "-m",
        "splitreel",
        "worker",
        "--name",
        "attic",
        "--main",
        f"127.0.0.1:{port}",
    ]
    command += ["--models", server.models, "--devices", "cpu"]
    hosts = []
    try:
        as_torchrun = {**os.environ, "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        yield lambda: hosts.append(subprocess.Popen(command, cwd=folder, env=as_torchrun))
    finally:
        file.unlink()
        for host in hosts:
            host.kill()
            host.wait(30)


@pytest.mark.release
def test_each_host_of_a_cluster_shows_with_its_link(front_end, server, tmp_path):
    view = pool_view(front_end, "cluster:home")
    attic = view.locator(".splitreel-host", has_text="attic")
    with cluster(server, tmp_path) as start_attic:
        prompt = start(server, "cluster:home", "hold", until=str(tmp_path / "never"))
        expect(attic).to_contain_text("connecting")
        start_attic()
        expect(attic).to_contain_text(re.compile(r"link [\d.]+ [MG]B/s.*CPU rank 1.*busy"))
        expect(view.locator("h4")).to_have_text(["ComfyUI's host", "attic"])

        button(front_end, "Stop workers").click()
        front_end.page.get_by_role("button", name="Confirm").click()
        with pytest.raises(PromptFailed, match="they were stopped"):
            server.wait(prompt)
        expect(attic).to_contain_text("not connected")


def test_the_panel_leaves_nothing_behind_when_closed(front_end):
    front_end.show_panel()
    front_end.page.get_by_role("button", name="Splitreel workers").click()
    expect(front_end.page.locator(".splitreel-panel, .splitreel-container")).to_have_count(0)
