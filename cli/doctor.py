"""`splitreel doctor`: what this machine offers, and a fix for each fault."""

from __future__ import annotations

import argparse
import json
import platform
import re
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from packaging.version import Version

from .. import __version__
from ..comfyui.shared.installation import find_installation
from ..models import libraries
from ..parallel.links import STAGED
from ..parallel.memory import gigabytes
from ..parallel.variables import variables
from ..workers.caller import executors, kept_speeds
from ..workers.caller.config import ParallelConfig
from ..workers.caller.errors import WorkerError
from .terminal import add_common_arguments, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser)


def run(args: argparse.Namespace) -> int:
    parallel_config, memory = ParallelConfig(args.devices), psutil.virtual_memory()
    report: dict[str, Any] = {
        "splitreel": __version__,
        "python": platform.python_version(),
        "platform": sys.platform,
        "libraries": {"torch": str(torch.__version__), **libraries.installed_versions()},
        "host_memory": {"total": memory.total, "available": memory.available},
        "comfyui": find_comfyui(),
        "pool": None,
    }
    problems = library_problems(report["libraries"]) + gpu_problems(torch.cuda.device_count())
    try:
        with (
            progress_bar("Starting workers and testing their link"),
            kept_speeds.apart(),  # the link as it is now
            executors.running(parallel_config) as executor,
        ):
            report["pool"] = executor.status()
        for worker in report["pool"]["workers"]:
            del worker["timeline"]
        problems += pool_problems(report["pool"])
    except WorkerError as error:
        fix = "Follow that advice. To find a bad device, try each one alone with --devices."
        problems.append(Problem(str(error), fix, fatal=True))
    problems += comfyui_problems(report["comfyui"])

    if args.json:
        print(json.dumps(report | {"problems": [problem._asdict() for problem in problems]}, indent=2))
    else:
        print(_as_text(report, problems))
    return int(any(problem.fatal for problem in problems))


def _as_text(report: dict[str, Any], problems: list[Problem]) -> str:
    memory, comfyui, pool = report["host_memory"], report["comfyui"], report["pool"]
    rows = [
        ("Splitreel", f"{report['splitreel']}, Python {report['python']}, {report['platform']}"),
        ("Libraries", ", ".join(f"{name} {version or 'missing'}" for name, version in report["libraries"].items())),
        ("Host memory", f"{gigabytes(memory['available'])} free of {gigabytes(memory['total'])}"),
        ("ComfyUI", f"{comfyui['version'] or 'unknown version'} in {comfyui['path']}" if comfyui else "not found"),
    ]
    if pool:
        for worker in pool["workers"]:
            place = f"{worker['device']} on {worker['host']}"
            rows.append((f"Worker {worker['rank']}", f"{place}, {worker['name']}, {gigabytes(worker['total_memory'])}"))
        rows += [("Backend", pool["link"] if len(pool["workers"]) > 1 else "none: there is one worker")]
        rows += [("Kernel", pool["notes"]["kernel"])]
        if pool["bandwidth"]:
            rows.append(("Link", f"{gigabytes(pool['bandwidth'])}/s from each worker to its host's others"))
        for host in pool["hosts"] if len(pool["hosts"]) > 1 else ():
            link = f", {gigabytes(host['bandwidth'])}/s from each to the main host" if host["bandwidth"] else ""
            rows.append(("Host", f"{host['name']}: {host['workers']} worker(s){link}"))
    lines = [f"{label:<14}{text}" for label, text in rows]
    for problem in problems:
        lines += ["", f"{'Problem' if problem.fatal else 'Note':<14}{problem.what}", f"{'Fix':<14}{problem.fix}"]
    return "\n".join(lines if problems else [*lines, "", "No problems found."])


_OLDEST_TORCH = "2.8"
_OLDEST_COMFYUI = "0.33"
# About one lane of PCIe 4. Below it, exchanging a video's tokens takes as long as computing them.
_SLOW_LINK_BYTES_PER_SECOND = 2e9


class Problem(NamedTuple):
    what: str
    fix: str
    fatal: bool = False  # something will fail, and not merely be slower


def library_problems(versions: dict[str, str | None]) -> list[Problem]:
    problems = [Problem(*found)] if (found := libraries.shortfall(versions)) else []
    if (version := versions["torch"]) and Version(version).release < Version(_OLDEST_TORCH).release:
        what = f"torch {version} is older than {_OLDEST_TORCH}."
        problems.append(Problem(what, "Install a newer build for your GPU.", fatal=True))
    return problems


def gpu_problems(num_gpus: int) -> list[Problem]:
    if num_gpus:
        return []
    if hidden := [name for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if name in variables]:
        fix = f"{hidden[0]} is {variables[hidden[0]]!r}. Unset it, or list the GPUs to use."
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
            "NCCL_P2P_DISABLE=1."
            if pool["link"] == "nccl"
            else f"SPLITREEL_BACKEND={re.split('[ ,]', pool['link'])[0]}."
        )
        problems.append(Problem(f"{pool['notes']['backend']}.", fix))
    elif len(gpus) > 1 and pool["link"] == STAGED:
        fix = "Unset SPLITREEL_BACKEND. Between hosts, use Linux, which has NCCL."
        problems.append(Problem("Data between GPUs goes through gloo, and the GPUs wait for all of it.", fix))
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
        named = variables.get("COMFYUI_DIR")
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
