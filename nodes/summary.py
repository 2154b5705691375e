"""One line on each launcher after a run.

The launcher cannot write it: it runs before any work is done, and not at all once its output is cached. ComfyUI tells
only its cache providers when a prompt ends, so the line comes from a provider that caches nothing.
"""

from __future__ import annotations

import functools
import logging
import re
from typing import Any

from comfy_api.latest import Caching, ComfyAPISync
from server import PromptServer

from ..workers.caller import executors
from ..workers.caller.config import DeviceSet, ParallelConfig
from .culprits import running_prompt
from .fallback import notices_of
from .head_start import start_workers_of

logger = logging.getLogger("splitreel")

_NO_WORK = "No work reached the workers in this run"
_GROWING = ("calls", "seconds", "wait_seconds", "last_error_at")


@functools.cache
def watch_prompts() -> None:
    """Not before a prompt has a launcher: with any provider at all, ComfyUI hashes the inputs of every node."""
    ComfyAPISync().caching.register_provider(_Summaries())


def _line(run: dict[str, Any]) -> str:
    """`run` is a pool's status, with each figure that only grows replaced by its growth during one prompt."""
    if run["last_error_at"] > 0:
        return "The workers met an error; see the Splitreel panel"
    if not run["calls"]:
        return _NO_WORK
    if not run["workers"]:
        return "The workers were stopped during this run"
    size = len(run["workers"])
    parts = [f"{run['seconds']:.1f} s on {size} worker{'s' * (size > 1)}"]
    if size > 1 and run["seconds"]:
        parts += [f"{run['wait_seconds'] / run['seconds']:.0%} waiting", _choice(run, "layout")]
    return " · ".join(filter(None, [*parts, _choice(run, "weights")]))


def _choice(run: dict[str, Any], topic: str) -> str:
    """A note without its reasons, for which only the panel has room."""
    return re.split(r" \(| on |,", run["notes"].get(topic, ""))[0]


class _Summaries(Caching.CacheProvider):
    def __init__(self) -> None:
        self._before = _statuses()

    def should_cache(self, context: Any, value: Any = None) -> bool:
        return False

    async def on_lookup(self, context: Any) -> None:
        return None

    async def on_store(self, context: Any, value: Any) -> None:
        pass

    def on_prompt_start(self, prompt_id: str) -> None:
        self._before = _statuses()
        start_workers_of(running_prompt().nodes)

    def on_prompt_end(self, prompt_id: str) -> None:
        server = PromptServer.instance
        runs = {
            device_set: status
            | {name: status[name] - self._before.get(device_set, {}).get(name, 0) for name in _GROWING}
            for device_set, status in _statuses().items()
        }
        for _, running_id, prompt, extra, *_ in server.prompt_queue.get_current_queue_volatile()[0]:
            lines = _lines(prompt, runs) if running_id == prompt_id else {}
            for line in dict.fromkeys(
                text.rpartition("\n")[2] for text in lines.values()
            ):  # notices are logged at once
                logger.info("Splitreel: %s", line.replace(" ·", ","))  # not every console has the dot
            if lines and server.client_id is not None:
                workflow = (extra.get("extra_pnginfo") or {}).get("workflow") or {}
                event = {"prompt_id": prompt_id, "workflow_id": workflow.get("id"), "nodes": lines}
                server.send_sync("splitreel.summary", event, server.client_id)


def _statuses() -> dict[DeviceSet, dict[str, Any]]:
    return {executor.device_set: executor.status() for executor in executors.all_executors()}


def _lines(prompt: dict[str, Any], runs: dict[DeviceSet, dict[str, Any]]) -> dict[str, str]:
    """By node id. Launchers on the same devices share their workers, and so their line."""
    lines = {}
    for node_id, node in prompt.items():
        devices = node["inputs"].get("devices")
        if node["class_type"] != "SplitreelLauncher":
            continue
        if run := _run_on(devices, runs):
            notice = ParallelConfig(devices).notice() if isinstance(devices, str) else run["notes"].get("devices")
            lines[node_id] = "\n".join(filter(None, [notice, *notices_of(node_id), _line(run)]))
        elif notices := notices_of(node_id):
            lines[node_id] = "\n".join([*notices, _NO_WORK])
    return lines


def _run_on(devices: Any, runs: dict[DeviceSet, dict[str, Any]]) -> dict[str, Any] | None:
    if not isinstance(devices, str):  # a link, whose value the prompt does not hold
        used = [run for run in runs.values() if run["calls"]] or list(runs.values())[:1]
        return used[0] if len(used) == 1 else None
    try:
        return runs.get(ParallelConfig(devices).device_set())
    except ValueError:  # the launcher has shown this error itself
        return None
