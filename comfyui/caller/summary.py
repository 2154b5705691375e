"""One line on each launcher after a run, and the verdict on each set-up check.

The launcher cannot write it: it runs before any work is done, and not at all once its output is cached. ComfyUI tells
only its cache providers when a prompt ends, so the line comes from a provider that caches nothing.
"""

from __future__ import annotations

import functools
import html
import logging
import logging.handlers
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management as mm
import execution
from comfy_api.latest import Caching, ComfyAPISync
from server import PromptServer

from ...workers.caller import executors
from ...workers.caller.config import DeviceSet, ParallelConfig
from .culprits import running_prompt
from .fallback import notices_of
from .head_start import start_workers_of

logger = logging.getLogger("splitreel")

_NO_WORK = "No work reached the workers in this run"
_GROWING = ("calls", "seconds", "wait_seconds", "last_error_at", "times_noted")
_ENDING = ""
_said: dict[str, str] = {}  # in the running prompt, by node id; and how it has ended, if not well
_warned: set[str] = set()  # the nodes that show a warning


@functools.cache
def watch_prompts() -> None:
    """Not before a prompt needs it: with any provider at all, ComfyUI hashes the inputs of every node."""
    ComfyAPISync().caching.register_provider(_Summaries())
    handle_error = execution.PromptExecutor.handle_execution_error

    @functools.wraps(handle_error)
    def note_ending(*args: Any, **kwargs: Any) -> Any:
        """A provider is not told how a prompt has ended."""
        is_cancel = any(isinstance(each, mm.InterruptProcessingException) for each in (*args, *kwargs.values()))
        _said[_ENDING] = "This run was cancelled" if is_cancel else "This run failed"
        return handle_error(*args, **kwargs)

    execution.PromptExecutor.handle_execution_error = note_ending


def say(node_id: str, text: str) -> None:
    """Show `text` at the foot of a node that is no launcher, once the running prompt has ended."""
    _said[node_id] = text


@contextmanager
def showing_warnings(node_id: str) -> Iterator[None]:
    """What is logged as a warning inside also appears on the node."""
    records = logging.handlers.BufferingHandler(capacity=100)
    records.setLevel(logging.WARNING)
    logger.addHandler(records)
    try:
        yield
    finally:
        logger.removeHandler(records)
        text = "\n".join(record.getMessage() for record in records.buffer)
        if text or node_id in _warned:
            PromptServer.instance.send_progress_text(html.escape(text), node_id)
        _warned.add(node_id) if text else _warned.discard(node_id)


def _line(run: dict[str, Any]) -> str:
    """`run` is a pool's status, with what only grows replaced by its growth during one prompt."""
    if run["last_error_at"] > 0:
        return "The workers met an error; see the Splitreel panel"
    if run["is_barred"] or (run["calls"] and not run["workers"]):
        return "The workers were stopped during this run"
    if _ENDING in _said or not run["calls"]:
        return _said.get(_ENDING, _NO_WORK)
    size = len(run["workers"])
    parts = [f"{run['seconds']:.1f} s on {size} worker{'s' * (size > 1)}"]
    if size > 1 and run["seconds"]:
        parts += [f"{run['wait_seconds'] / run['seconds']:.0%} waiting", _choice(run, "layout")]
    return " · ".join(filter(None, [*parts, _choice(run, "weights")]))


def _choice(run: dict[str, Any], topic: str) -> str:
    """A note of this run, without its reasons, for which only the panel has room."""
    return re.split(r" \(| on |,", run["notes"][topic])[0] if run["times_noted"][topic] else ""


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
        _said.clear()
        _lift_bars()
        self._before = _statuses()
        start_workers_of(running_prompt().nodes)

    def on_prompt_end(self, prompt_id: str) -> None:
        server, runs = PromptServer.instance, _statuses()
        _lift_bars()
        for device_set in runs.keys() & self._before.keys():
            runs[device_set] |= {name: runs[device_set][name] - self._before[device_set][name] for name in _GROWING}
        prompt, extra = running_prompt()
        lines = _lines(prompt, runs)
        for line in dict.fromkeys(text.rpartition("\n")[2] for text in lines.values()):  # notices are logged at once
            logger.info("Splitreel: %s", line.replace(" ·", ","))  # not every console has the dot
        checks = [node_id for node_id, node in prompt.items() if node.get("class_type") == "SplitreelSetupCheck"]
        lines |= {node_id: _said.get(node_id) or _said.get(_ENDING, "Not checked in this run") for node_id in checks}
        if lines and server.client_id is not None:
            workflow = (extra.get("extra_pnginfo") or {}).get("workflow") or {}
            event = {"prompt_id": prompt_id, "workflow_id": workflow.get("id"), "nodes": lines}
            server.send_sync("splitreel.summary", event, server.client_id)


def _lift_bars() -> None:
    for executor in executors.all_executors():
        executor.is_barred = False


def _statuses() -> dict[DeviceSet, dict[str, Any]]:
    return {
        each.device_set: each.status() | {"times_noted": each.times_noted.copy(), "is_barred": each.is_barred}
        for each in executors.all_executors()
    }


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
        else:
            notices = notices_of(node_id)
            lines[node_id] = "\n".join([*notices, _said.get(_ENDING, _NO_WORK)])
    return lines


def _run_on(devices: Any, runs: dict[DeviceSet, dict[str, Any]]) -> dict[str, Any] | None:
    if not isinstance(devices, str):  # a link, whose value the prompt does not hold
        used = [run for run in runs.values() if run["calls"]] or list(runs.values())[:1]
        return used[0] if len(used) == 1 else None
    try:
        return runs.get(ParallelConfig(devices).device_set())
    except ValueError:  # the launcher has shown this error itself
        return None
