"""The one place where the pack starts a process.

A worker is a fresh copy of the caller's own Python, running `workers/worker/boot.py`. No shell is involved, and nothing
from a workflow reaches the command. It is not started by multiprocessing, which would import ComfyUI's main.py again.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired
from typing import Any

from ...parallel.channel import Address
from ...parallel.variables import variables
from .config import DeviceSet
from .devices import worker_environment

Process = Popen[bytes]


def spawn(device_set: DeviceSet, address: Address, token: str, rank: int, gpu: int | None) -> Process:
    command = [sys.executable, *["-s"] * sys.flags.no_user_site, str(Path(__file__).parents[1] / "worker" / "boot.py")]
    environment = worker_environment(device_set.local, variables)
    if device_set.cluster is None:
        environment.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    # In a process group of its own, a stopped worker is hung up by the system when its parent dies.
    own_group: dict[str, Any] = {"process_group": 0} if sys.platform != "win32" and sys.version_info >= (3, 11) else {}
    process = Popen(command, stdin=PIPE, stdout=2, env=environment, **own_group)
    settings = {"parent": os.getpid(), "address": address, "token": token, "rank": rank, "gpu": gpu}
    assert process.stdin is not None
    with suppress(OSError):  # a worker that has already died is reported by its exit code
        process.stdin.write(json.dumps(settings).encode() + b"\n")
        process.stdin.flush()
    return process


def exit_code(process: Process, seconds: float) -> int | None:
    """None if the process still runs after so long."""
    try:
        return process.wait(seconds)
    except TimeoutExpired:
        return None
