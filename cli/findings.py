"""What `splitreel doctor` looks for, and the fix for each finding."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version

from ..models.comfyui.host import find_installation
from ..parallel.memory import gigabytes

_OLDEST_LIBRARIES = {"torch": "2.8", "diffusers": "0.43", "transformers": "5", "accelerate": "1.0", "peft": "0.17"}
_OLDEST_COMFYUI = "0.33"
# About one lane of PCIe 4. Below it, exchanging a video's tokens takes as long as computing them.
_SLOW_LINK_BYTES_PER_SECOND = 2e9


class Problem(NamedTuple):
    what: str
    fix: str
    fatal: bool = False  # something will fail, and not merely be slower


def library_versions() -> dict[str, str | None]:
    def version(name: str) -> str | None:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            return None

    return {name: version(name) for name in _OLDEST_LIBRARIES}


def library_problems(versions: dict[str, str | None]) -> list[Problem]:
    problems = []
    for name, oldest in _OLDEST_LIBRARIES.items():
        version = versions[name]
        if version is None or Version(version).release < Version(oldest).release:
            what = f"{name} {version} is older than {oldest}." if version else f"{name} is missing; pipelines need it."
            fix = f'Run: pip install "{name}>={oldest}"' if name != "torch" else "Install a newer build for your GPU."
            problems.append(Problem(what, fix, fatal=True))
    return problems


def gpu_problems(num_gpus: int) -> list[Problem]:
    if num_gpus:
        return []
    if hidden := [name for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if name in os.environ]:
        fix = f"{hidden[0]} is {os.environ[hidden[0]]!r}. Unset it, or list the GPUs to use."
    elif shutil.which("nvidia-smi") or shutil.which("rocm-smi"):
        fix = "A GPU driver is installed, so install a CUDA or ROCm build of torch that it supports."
    else:
        fix = "Install a GPU driver and a CUDA or ROCm build of torch. The demo and the tests run without."
    return [Problem("torch sees no GPU, and real models are far too slow on a CPU.", fix)]


def pool_problems(pool: dict[str, Any]) -> list[Problem]:
    """For `Executor.status()` of a pool that has started."""
    problems = []
    gpus = [worker for worker in pool["workers"] if worker["device"] != "cpu"]
    if len({(worker["host"], worker["device"]) for worker in gpus}) < len(gpus):
        problems.append(Problem("Workers share a GPU, which is no faster than one.", "List each GPU once."))
    elif "backend" in pool["notes"]:
        fix = "Run with NCCL_DEBUG=INFO for the reason. To skip the failed tries, set " + (
            "NCCL_P2P_DISABLE=1." if pool["link"] == "nccl" else "SPLITREEL_BACKEND=gloo."
        )
        problems.append(Problem(f"{pool['notes']['backend']}.", fix))
    elif len(gpus) > 1 and pool["link"] != "nccl":
        fix = "Use Linux or WSL 2, which have NCCL." if sys.platform == "win32" else "Unset SPLITREEL_BACKEND."
        problems.append(Problem("Data between GPUs goes through host memory, which is slower than NCCL.", fix))
    if len({worker["name"] for worker in gpus}) > 1:
        what = "The GPUs differ, and work is shared evenly, so the slowest sets the pace."
        problems.append(Problem(what, "Leave out of `devices` any GPU that is much slower than the others."))
    for key, fix in (
        ("bandwidth", "Look for a card in a x1 slot or on a riser: `nvidia-smi -q` shows each link's width."),
        ("host_bandwidth", "Join the hosts with a faster network, or use them for the two guidance branches."),
    ):
        if gpus and pool[key] and pool[key] < _SLOW_LINK_BYTES_PER_SECOND:
            problems.append(Problem(f"A link carries only {gigabytes(pool[key])}/s, which limits the speed-up.", fix))
    return problems


def find_comfyui() -> dict[str, Any] | None:
    installation = find_installation()
    if installation is None:
        return None
    path = installation.root
    stamp = path / "comfyui_version.py"
    version = re.search(r"__version__ = [\"'](.+?)[\"']", stamp.read_text("utf-8")) if stamp.is_file() else None
    packs = [file.parents[1] for file in path.glob("custom_nodes/*/nodes/pipeline_nodes.py")]
    installed = [str(pack) for pack in packs if (pack / "parallel").is_dir() and pack.suffix != ".disabled"]
    return {"path": str(path), "version": version and version[1], "packs": installed}


def comfyui_problems(comfyui: dict[str, Any] | None) -> list[Problem]:
    if comfyui is None:
        named = os.environ.get("COMFYUI_DIR")
        what = f"COMFYUI_DIR is {named}, which is not a ComfyUI." if named else "No ComfyUI was found."
        return [Problem(what, "Only the nodes need one. Set COMFYUI_DIR to the folder with its main.py.")]
    problems, custom_nodes = [], Path(comfyui["path"], "custom_nodes")
    if comfyui["version"] and Version(comfyui["version"]) < Version(_OLDEST_COMFYUI):
        what = f"ComfyUI {comfyui['version']} is older than {_OLDEST_COMFYUI}."
        problems.append(Problem(what, "Update ComfyUI.", fatal=True))
    if not comfyui["packs"]:
        what = "That ComfyUI has no Splitreel in custom_nodes; pip alone does not add the nodes."
        problems.append(Problem(what, f"Clone this repository into {custom_nodes}, and restart ComfyUI."))
    elif len(comfyui["packs"]) > 1:
        problems.append(
            Problem(f"Splitreel is installed {len(comfyui['packs'])} times.", f"Keep one in {custom_nodes}.")
        )
    return problems
