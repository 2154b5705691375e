"""Following each prompt that has a node of this pack, to make its record and a line on each launcher.

The launcher cannot write it: it runs before any work is done, and not at all once its output is cached.
"""

from __future__ import annotations

import contextlib
import functools
import html
import logging
import logging.handlers
import re
from collections.abc import Iterator
from typing import Any

import execution
from comfy_execution.progress import add_progress_handler
from server import PromptServer

from ...prompts.knowledge import LAUNCHER, SOCKETS
from ...prompts.reading import Prompt, links_into, setting_of
from ...workers.caller import executors
from ...workers.caller.config import DeviceSet, ParallelConfig
from . import leftovers, run_record
from .culprits import running_prompt
from .fallback import notices_of
from .head_start import start_workers_of
from .run_record import Report, Run, State

logger = logging.getLogger("splitreel")

Status = dict[str, Any]  # a pool's, with what only grows replaced by its growth during one prompt

_SETUP_CHECK = "SplitreelSetupCheck"
_ENDINGS: dict[str, State] = {
    "execution_success": "done",
    "execution_error": "failed",
    "execution_interrupted": "cancelled",
}
_BAD_ENDINGS = {"failed": "This run failed", "cancelled": "This run was cancelled"}
_NO_WORK = "No work reached the workers in this run"
_GROWING = ("calls", "seconds", "wait_seconds", "last_error_at", "times_noted")
_before: dict[DeviceSet, Status] = {}  # as the running prompt began
_said: dict[str, str] = {}  # in the running prompt, by node id
_warned: set[str] = set()  # the nodes that show a warning


def has_our_nodes(prompt: object) -> bool:
    """For anything that a client may send."""
    nodes = prompt.values() if isinstance(prompt, dict) else ()
    return any(isinstance(node, dict) and str(node.get("class_type")).startswith("Splitreel") for node in nodes)


@functools.cache
def watch_prompts() -> None:
    """ComfyUI has no hook for a prompt's start and end, so this reads the messages that it sends about them."""
    add_message = execution.PromptExecutor.add_message

    @functools.wraps(add_message)
    def read_and_add(executor: Any, event: str, data: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        with run_record.never_failing():
            _on_message(event, data, executor.caches.outputs)
        return add_message(executor, event, data, *args, **kwargs)

    execution.PromptExecutor.add_message = read_and_add


def say(node_id: str, text: str) -> None:
    """Show `text` at the foot of a node that is no launcher, once the running prompt has ended."""
    _said[node_id] = text


@contextlib.contextmanager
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


def device_sets_of(prompt: Prompt) -> dict[str, DeviceSet]:
    """By the id of each launcher and set-up check whose devices are known and sound."""
    found = {}
    for node_id, node in prompt.items():
        devices = setting_of(prompt, node_id, "devices") if node["class_type"] in (LAUNCHER, _SETUP_CHECK) else None
        if isinstance(devices, str):
            with contextlib.suppress(ValueError):  # the node itself says what is wrong
                found[node_id] = ParallelConfig(devices).device_set()
    return found


def _on_message(event: str, data: dict[str, Any], outputs: Any) -> None:
    if event == "execution_start":
        prompt, extra_data = running_prompt()
        if has_our_nodes(prompt):
            _begin(Run(data["prompt_id"], prompt, extra_data, outputs))
    elif run := run_record.running():
        if event == "execution_cached":
            add_progress_handler(run)
            run.reuse(data["nodes"])
        elif event in _ENDINGS:
            _end(run, _ENDINGS[event])


def _begin(run: Run) -> None:
    _said.clear()
    for device_set in device_sets_of(run.prompt).values():
        executors.executor_for(device_set)  # so that a stop finds it before its workers have started
    _lift_bars()
    _before.clear()
    _before.update(_statuses())
    run_record.latest = run
    start_workers_of(run.prompt)
    leftovers.clear(run.prompt, run.outputs)


def _end(run: Run, state: State) -> None:
    pools, reports = _statuses(), {}
    _lift_bars()
    try:
        for device_set in pools.keys() & _before.keys():
            pools[device_set] |= {name: pools[device_set][name] - _before[device_set][name] for name in _GROWING}
        reports = reports_on(run.prompt, pools, state)
    finally:
        run.end(state, reports)
    lines = [report["line"] for node_id, report in reports.items() if run.prompt[node_id]["class_type"] == LAUNCHER]
    for line in dict.fromkeys([*lines, *run.record["times"].splitlines()]):  # notices are logged at once
        logger.info("Splitreel: %s", line.replace(" ·", ","))  # not every console has the dot
    server = PromptServer.instance
    if reports and server.client_id is not None:
        workflow = (run.extra_data.get("extra_pnginfo") or {}).get("workflow") or {}
        texts = {node_id: "\n".join([*report["notices"], report["line"]]) for node_id, report in reports.items()}
        event = {"prompt_id": run.record["prompt_id"], "workflow_id": workflow.get("id"), "nodes": texts}
        server.send_sync("splitreel.summary", event | {"run": run.record}, server.client_id)


def reports_on(prompt: Prompt, pools: dict[DeviceSet, Status], state: State) -> dict[str, Report]:
    """By node id. Launchers on the same devices share their workers, and so their line."""
    device_sets, reports = device_sets_of(prompt), {}
    used = [pool for pool in pools.values() if pool["calls"]]
    for node_id, node in prompt.items():
        # The value of a link is not in the prompt.
        pool = pools.get(device_sets[node_id]) if node_id in device_sets else used[0] if len(used) == 1 else None
        devices = pool["devices"] if pool else None
        if node["class_type"] == _SETUP_CHECK:
            line = _said.get(node_id) or _BAD_ENDINGS.get(state, "Not checked in this run")
            reports[node_id] = Report(devices=devices, source=None, notices=[], line=line)
        elif node["class_type"] == LAUNCHER:
            notes = pool["notes"] if pool else {}
            asked = setting_of(prompt, node_id, "devices")
            fewer = ParallelConfig(asked).notice() if node_id in device_sets else notes.get("devices")
            notices = [fewer, *notices_of(node_id), notes.get("speeds")]
            links, line = links_into(node), _line(pool, state)
            source = next((links[socket][0] for socket in SOCKETS if socket in links), None)
            reports[node_id] = Report(devices=devices, source=source, notices=[*filter(None, notices)], line=line)
    return reports


def _line(pool: Status | None, state: State) -> str:
    if pool and pool["last_error_at"] > 0:
        return "The workers met an error; see the Splitreel panel"
    if pool and (pool["is_barred"] or (pool["calls"] and not pool["workers"])):
        return "The workers were stopped during this run"
    if state in _BAD_ENDINGS or not (pool and pool["calls"]):
        return _BAD_ENDINGS.get(state, _NO_WORK)
    size = len(pool["workers"])
    parts = [f"{pool['seconds']:.1f} s on {size} worker{'s' * (size > 1)}"]
    if size > 1 and pool["seconds"]:
        parts += [f"{pool['wait_seconds'] / pool['seconds']:.0%} waiting", _choice(pool, "layout")]
    return " · ".join(filter(None, [*parts, _choice(pool, "weights")]))


def _choice(pool: Status, topic: str) -> str:
    """A note of this run, without its reasons, for which only the panel has room."""
    return re.split(r" \(| on |,", pool["notes"][topic])[0] if pool["times_noted"][topic] else ""


def _lift_bars() -> None:
    for executor in executors.all_executors():
        executor.is_barred = False


def _statuses() -> dict[DeviceSet, Status]:
    return {
        each.device_set: each.status() | {"times_noted": each.times_noted.copy(), "is_barred": each.is_barred}
        for each in executors.all_executors()
    }
