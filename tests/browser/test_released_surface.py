"""What was written against a release keeps working. Each folder of data/released is as that commit stored it."""

import inspect
import json
import re

import pytest

import splitreel
from browser.templates import SETUP_CHECK, shrunk, twin
from browser.test_twins import VIDEOS, saved_video
from splitreel.cli.main import main
from splitreel.parallel.links import usable_backends
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.protocol import Deadlines
from support.comfy_server import PACK

RELEASES = sorted((PACK / "tests/data/released").iterdir())
WORKFLOWS = [path for release in RELEASES for path in sorted((release / "workflows").iterdir())]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def read(path):
    return json.loads(path.read_bytes())


@pytest.mark.comfyui
@each_release
def test_nodes_keep_their_inputs_and_outputs_and_new_inputs_are_optional_and_last(server, release):
    for node_id, then in read(release / "surface.json")["nodes"].items():
        now = server.get(f"/object_info/{node_id}")[node_id]
        inputs = now["input"]["required"] | now["input"].get("optional", {})
        assert list(inputs)[: len(then["inputs"])] == list(then["inputs"])
        assert set(now["input"]["required"]) <= {name for name, old in then["inputs"].items() if old["required"]}
        assert now["output"][: len(then["outputs"])] == then["outputs"]
        for name, old in then["inputs"].items():
            kind, options = inputs[name]
            assert (kind, options.get("default")) == (old["type"], old.get("default")), (node_id, name)
            assert set(old.get("options", ())) <= set(options.get("options", ()))


def meaning(prompt):
    """Without titles, and with the value that a launcher of before its fallback input gets."""
    added = {"SplitreelLauncher": {"fallback": "unsplit"}}
    return {
        key: (node["class_type"], added.get(node["class_type"], {}) | node["inputs"]) for key, node in prompt.items()
    }


def is_first_of_its_kind(path):
    prompts = {each: meaning(read(each)) for each in sorted(path.parents[2].glob(f"*/api/{path.name}"))}
    return path == next(each for each, prompt in prompts.items() if prompt == prompts[path])


@pytest.mark.comfyui
@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: f"{path.parents[1].name} {path.stem}")
@pytest.mark.release_except("9d3dd41 LTX-2.5 text", "9d3dd41 Wan", "1ae8dd1 LTX-Video", "Set-up")
def test_a_stored_workflow_opens_with_its_values_and_its_stored_prompt_runs(front_end, server, path):
    name, stored = path.stem, read(path.parents[1] / "api" / path.name)
    front_end.open(read(path), name)
    opened = front_end.prompt()
    assert opened.keys() == stored.keys()
    for node_id, node in stored.items():
        assert opened[node_id]["class_type"] == node["class_type"]
        assert opened[node_id]["inputs"] | node["inputs"] == opened[node_id]["inputs"]
    if name == SETUP_CHECK:
        assert stored == twin(name), "run it here: test_templates.py runs only today's"
    elif is_first_of_its_kind(path.parents[1] / "api" / path.name):
        assert saved_video(server, shrunk(stored, name)) == VIDEOS[name]


@pytest.mark.comfyui
def test_the_routes_answer(server):
    assert "pools" in server.get("/splitreel/status")
    server.post("/splitreel/free")
    assert all(pool["models"] == 0 for pool in server.get("/splitreel/status")["pools"])
    server.post("/splitreel/stop")
    assert all(pool["state"] == "stopped" for pool in server.get("/splitreel/status")["pools"])


@each_release
def test_commands_keep_their_flags(release, capsys):
    for command, flags in read(release / "surface.json")["commands"].items():
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
        assert set(flags) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out)), command


@each_release
def test_the_python_api_keeps_its_arguments_and_its_status(release):
    workers = splitreel.Workers("cpu:2", weights="shard", layout="ring", kernel="torch")
    assert set(read(release / "surface.json")["status"]) <= workers.status().keys()
    inspect.signature(splitreel.Workers).bind(devices="auto")
    inspect.signature(workers.put).bind(pipeline=None, loras={})
    assert issubclass(splitreel.WorkerError, RuntimeError)


@each_release
def test_a_stored_cluster_file_opens_from_its_variable(release, monkeypatch):
    monkeypatch.setenv("SPLITREEL_CLUSTERS", str(release / "clusters.json"))
    cluster = ParallelConfig("cluster:home").device_set().cluster
    assert (cluster.address, cluster.port, cluster.hosts) == ("10.0.0.1", 29650, (("attic", 2),))


def test_the_other_variables_are_read(monkeypatch):
    for name in ("start", "hosts", "link", "silence", "progress", "grace"):
        monkeypatch.setenv(f"SPLITREEL_{name.upper()}_SECONDS", "12.5")
        assert getattr(Deadlines(), name) == 12.5
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: True)
    assert usable_backends()[0] == "nccl"
    monkeypatch.setenv("SPLITREEL_BACKEND", "gloo")
    assert usable_backends() == ["gloo"]
