"""Running a benchmark in a process of its own: under ComfyUI's interpreter, or on a throttled link, where needed."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..comfyui.shared.installation import find_installation
from .harness import Row, Settings
from .projection import Projection

# By name: whether it needs ComfyUI. Each is a module beside this one, with `run(settings) -> list[Row]`.
BENCHMARKS = {
    "scale": True,
    "wan": True,
    "sampling": True,
    "stages": True,
    "whole_prompt": True,
    "decode_stock": True,
    "pipelines": False,
    "decode_pipelines": False,
    "magi2": False,
    "released": True,
}
_MOST_SECONDS = 2 * 3600
# The bucket holds two of loopback's packets, and the queue is long enough that none is dropped.
_THROTTLE = 'ip link set lo up && tc qdisc add dev lo root tbf rate "$0" burst 128kb latency 2s && exec "$@"'
# As a GPU's allocator does. Left alone, glibc gives memory back or not by the luck of a process's heap, which moves its
# time by some percent. The baseline and the workers get this alike.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 28), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


def run_benchmark(name: str, settings: Settings) -> list[Row]:
    return [Row(**row) for row in _run(name, settings, BENCHMARKS[name])]


def run_projection(settings: Settings) -> list[Projection]:
    settings = dataclasses.replace(settings, devices="cpu:1", throttle=None)
    return [Projection(**row) for row in _run("projection", settings, find_installation() is not None)]


def _run(name: str, settings: Settings, in_comfyui: bool) -> Any:
    python = sys.executable
    if in_comfyui:
        installation = find_installation()
        if installation is None:
            raise ValueError(f"The benchmark {name} needs ComfyUI. Set COMFYUI_DIR and COMFYUI_PYTHON.")
        python = str(installation.python)
    environment = dict(os.environ)
    if not name.startswith("decode"):  # those measure memory too
        environment.update(KEEP_FREED_MEMORY)
    if settings.throttle:  # workers would otherwise talk past the loopback device
        environment.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
        if settings.device.type == "cpu":
            environment.update(SPLITREEL_BACKEND="gloo")
    with tempfile.TemporaryDirectory(prefix="splitreel-bench-") as folder:
        fields = json.dumps(dataclasses.asdict(settings) | {"folder": folder})
        command = [*_on_link(settings.throttle), python, str(Path(__file__).with_name("boot.py")), name, fields]
        try:
            code = subprocess.run(command, cwd=folder, env=environment, stdout=2, timeout=_MOST_SECONDS).returncode
        except subprocess.TimeoutExpired:
            raise RuntimeError(f"The benchmark {name} did not end within {_MOST_SECONDS} s.") from None
        if code:
            raise RuntimeError(f"The benchmark {name} ended with code {code}; its output is above.")
        return json.loads(Path(folder, "rows.json").read_text())


def _on_link(megabits: float | None) -> list[str]:
    """The command prefix for a private network namespace. The machine's own loopback is never touched."""
    if not megabits:
        return []
    if sys.platform != "linux" or not all(map(shutil.which, ("unshare", "ip", "tc"))):
        raise ValueError("--throttle needs Linux with unshare, ip and tc (the packages util-linux and iproute2).")
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    return ["unshare", *as_root, "--net", "sh", "-c", _THROTTLE, f"{megabits:g}mbit"]
