"""A real ComfyUI server for a benchmark, and the time that each node of a prompt takes as its client sees it."""

from __future__ import annotations

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from .harness import Settings

_HERE = Path(__file__).resolve().parent
_START_SECONDS = 300
_PROMPT_SECONDS = 1800


@dataclass(frozen=True)
class Server:
    url: str
    folder: Path  # of its log and its output
    process: subprocess.Popen[bytes]

    def run(self, prompt: dict[str, Any]) -> tuple[Counter[str], list[str]]:
        """The seconds by node id, and what its launchers said of work that ran unsplit."""
        try:
            return asyncio.run(asyncio.wait_for(self._run(prompt), _PROMPT_SECONDS))
        except (aiohttp.ClientError, asyncio.TimeoutError, TypeError) as error:  # the last, from a closed socket
            raise self._failure(repr(error)) from error

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while "To see the GUI go to" not in self._log():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self._failure("it did not start")
            time.sleep(0.2)

    def worker_ids(self) -> list[int]:
        """The processes of its one pool, by rank."""
        workers = [child for child in psutil.Process(self.process.pid).children() if "boot.py" in child.cmdline()[-1]]
        return [worker.pid for worker in sorted(workers, key=lambda worker: (worker.create_time(), worker.pid))]

    def measure_again(self) -> None:
        with urllib.request.urlopen(f"{self.url}/splitreel/measure", b"", _START_SECONDS):
            pass

    async def _run(self, prompt: dict[str, Any]) -> tuple[Counter[str], list[str]]:
        async with aiohttp.ClientSession(self.url) as session, session.ws_connect("/ws?clientId=bench") as events:
            answer = await (await session.post("/prompt", json={"prompt": prompt, "client_id": "bench"})).json()
            if answer.get("error") or answer["node_errors"]:
                raise self._failure(json.dumps(answer))
            seconds: Any = Counter()
            node, since = "", time.perf_counter()
            while node is not None:
                message = await events.receive()
                if message.type == aiohttp.WSMsgType.BINARY:  # a preview, or a node's text
                    continue
                event = json.loads(message.data)
                if event["type"] == "execution_error":
                    raise self._failure(event["data"]["exception_message"])
                if event["type"] == "executing":
                    now = time.perf_counter()
                    seconds[node] += now - since
                    node, since = event["data"]["node"], now
            history = await (await session.get(f"/history/{answer['prompt_id']}")).json()
        notices = history[answer["prompt_id"]]["prompt"][3].get("splitreel_notices", {})
        return seconds, [notice for own in notices.values() for notice in own]

    def _log(self) -> str:
        return (self.folder / "comfyui.log").read_text(errors="replace")

    def _failure(self, reason: str) -> RuntimeError:
        return RuntimeError(f"ComfyUI failed: {reason}\n{self._log()[-4000:]}")


@contextmanager
def serving(settings: Settings, comfyui: Path, has_pack: bool) -> Iterator[Server]:
    """Its models and inputs are below the settings' folder. Without the pack, it is stock ComfyUI."""
    folder, pack = settings.folder / ("launched" if has_pack else "stock"), _HERE.parent
    for each in (folder, settings.folder / "custom_nodes", settings.folder / "input"):
        each.mkdir(exist_ok=True)
    (folder / "paths.yaml").write_text(json.dumps({"bench": {"custom_nodes": f"{_HERE}\n{pack.parent}"}}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, comfyui / "main.py", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"]
    command += ["--base-directory", settings.folder, "--output-directory", folder, "--user-directory", folder]
    command += ["--database-url", "sqlite:///:memory:", "--extra-model-paths-config", folder / "paths.yaml"]
    command += ["--disable-all-custom-nodes", "--whitelist-custom-nodes", "prompt_nodes.py", *[pack.name] * has_pack]
    command += ["--use-pytorch-cross-attention", "--disable-auto-launch"]
    command += (
        ["--cpu"] if settings.device.type == "cpu" else [] if has_pack else [f"--cuda-device={settings.device.index}"]
    )
    environment = os.environ | {"OMP_NUM_THREADS": str(settings.threads)}
    with (folder / "comfyui.log").open("wb") as log:
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        yield Server(f"http://127.0.0.1:{port}", folder, process)
    finally:
        process.kill()
        process.wait(30)
