"""Installing the pack as ComfyUI-Manager does, into a ComfyUI that has no diffusers."""

import json
import shlex
import subprocess

import pytest

from splitreel.comfyui.shared.installation import find_installation
from support.comfy_server import PACK, ComfyServer, PromptFailed
from support.graphs import assert_next_prompt_is_right


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_the_pack_asks_for_no_package():
    assert [line for line in (PACK / "requirements.txt").read_text().splitlines() if not line.startswith("#")] == []


@pytest.mark.comfyui
@pytest.mark.release
@pytest.mark.parametrize("major", [4, 5])
def test_installing_beside_transformers_changes_nothing_and_stock_graphs_run_split(major, tmp_path):
    """The environment borrows ComfyUI's packages, and pip puts what it changes in front of them."""
    theirs, python = find_installation().python, tmp_path / "an environment/bin/python"
    output_of(theirs, "-m", "venv", "--without-pip", python.parents[1])
    site = ["-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    (tmp_path / output_of(python, *site) / "borrowed.pth").write_text(output_of(theirs, *site))
    pip = [python, "-m", "pip"]
    output_of(*pip, "install", f"transformers=={major}.*")
    before = {package["name"]: package["version"] for package in json.loads(output_of(*pip, "list", "--format=json"))}
    if "diffusers" in before:
        pytest.skip("this ComfyUI has diffusers")
    frozen = output_of(*pip, "freeze")
    output_of(*pip, "install", "--requirement", PACK / "requirements.txt")
    assert output_of(*pip, "freeze") == frozen and before["transformers"].startswith(f"{major}.")

    with ComfyServer(tmp_path / "base", lent=(), python=python) as server:
        assert_next_prompt_is_right(server, {"devices": "cpu:2", "layout": "ulysses", "fallback": "error"})
        assert server.pool("cpu:2")["notes"]["layout"].startswith("ulysses=2")
        check = server.run(json.loads((PACK / "workflows/api/Set-up check.json").read_bytes()))
        assert check["2"]["text"][0].startswith("PASSED")

        (server.models / "diffusers/ltx").mkdir(parents=True)
        (server.models / "diffusers/ltx/model_index.json").write_text("{}")
        load = {"class_type": "SplitreelLoadPipeline", "inputs": {"folder": "ltx"}}
        with pytest.raises(PromptFailed, match="diffusers is missing") as refusal:
            server.run({"1": load, "2": {"class_type": "PreviewAny", "inputs": {"source": ["1", 0]}}})
    command = shlex.split(str(refusal.value).splitlines()[-1])
    assert command[0] == str(python) and ("transformers>=5" in command) == (major == 4)
    output_of(*command)
    output_of(python, "-c", "from diffusers import LTX2Pipeline; import peft")
