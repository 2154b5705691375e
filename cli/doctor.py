"""`splitreel doctor`: what this machine offers, and a fix for each thing that is wrong with it."""

from __future__ import annotations

import argparse
import json
import platform
import sys
from typing import Any

import psutil
import torch

from .. import __version__
from ..parallel.memory import gigabytes
from ..workers.caller import executors
from ..workers.caller.config import ParallelConfig
from ..workers.caller.errors import WorkerError
from . import findings
from .findings import Problem
from .terminal import add_common_arguments, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser)


def run(args: argparse.Namespace) -> int:
    parallel_config, memory = ParallelConfig(args.devices), psutil.virtual_memory()
    report: dict[str, Any] = {
        "splitreel": __version__,
        "python": platform.python_version(),
        "platform": sys.platform,
        "libraries": findings.library_versions(),
        "host_memory": {"total": memory.total, "available": memory.available},
        "comfyui": findings.find_comfyui(),
        "pool": None,
    }
    problems = findings.library_problems(report["libraries"]) + findings.gpu_problems(torch.cuda.device_count())
    try:
        with progress_bar("Starting workers and testing their link"), executors.running(parallel_config) as executor:
            report["pool"] = executor.status()
        for worker in report["pool"]["workers"]:
            del worker["timeline"]
        problems += findings.pool_problems(report["pool"])
    except WorkerError as error:
        fix = "Follow that advice. To find a bad device, try each one alone with --devices."
        problems.append(Problem(str(error), fix, fatal=True))
    problems += findings.comfyui_problems(report["comfyui"])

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
