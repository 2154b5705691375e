"""What the browser asks for: routes and a websocket event. None of them waits on the loop."""

from __future__ import annotations

import asyncio
import io
import logging
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

from aiohttp import web
from server import PromptServer

from ..comfyui.caller.culprits import running_prompt
from ..comfyui.caller.queueing import devices_fault
from ..prompts.findings import check
from ..prompts.knowledge import LAUNCHER
from ..prompts.reading import prompt_in, read_document
from ..prompts.rewiring import rewire
from ..prompts.signs import family_names
from ..workers.caller import executors
from ..workers.caller.executor import Executor

logger = logging.getLogger("splitreel")

_TICK_SECONDS = 0.5
_TIMELINE_SECONDS = 30
# Every client gets every event, so an event holds only the timeline's end. The panel keeps the rest.
_EVENT_TIMELINE_SECONDS = 4
_POOL_FIELDS = ("devices", "state", "link", "bandwidth", "host_bandwidth", "hosts", "notes", "models")
_WORKER_FIELDS = ("rank", "host", "device", "name", "state", "total_memory")

_tasks: list[asyncio.Task[None]] = []  # the loop itself holds a task only weakly


def install() -> None:
    server = PromptServer.instance
    server.routes.get("/splitreel/status")(_answer_status)
    server.routes.post("/splitreel/free")(_doing(executors.release_models))
    server.routes.post("/splitreel/stop")(_doing(_stop))
    server.routes.post("/splitreel/plan")(_answer_plan)
    _tasks.append(server.loop.create_task(_announce_changes(server)))


async def _answer_status(_request: web.Request) -> web.Response:
    return web.json_response(_status(_TIMELINE_SECONDS))


def _doing(action: Callable[[], None]) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handler(request: web.Request) -> web.Response:
        await asyncio.to_thread(action)
        return await _answer_status(request)

    return handler


def _stop() -> None:
    """A prompt that is still on its way to the sampler must not start them again."""
    for executor in executors.all_executors() if _is_running() else ():
        executor.is_barred = True
    executors.stop_workers()


def _is_running() -> bool:
    return any(node.get("class_type") == LAUNCHER for node in running_prompt().nodes.values())


async def _answer_plan(request: web.Request) -> web.Response:
    """Reads the prompt that it is sent, and changes nothing on the server."""
    try:
        return web.json_response(await asyncio.to_thread(_plan, await request.read()))
    except ValueError as error:
        return web.Response(status=400, text=str(error))


def _plan(body: bytes) -> dict[str, Any]:
    document = read_document(io.BytesIO(body))
    prompt, fixed = prompt_in(document), document.get("fixed")
    launchers = {node_id: node for node_id, node in prompt.items() if node.get("class_type") == LAUNCHER}
    reset = [node_id for node_id, node in launchers.items() if devices_fault(node["inputs"].get("devices"))]
    for node_id in reset:
        launchers[node_id]["inputs"]["devices"] = "auto"
    rewiring = rewire(prompt, fixed=[*map(str, fixed)] if isinstance(fixed, list) else ())
    return asdict(rewiring) | {
        "reset": reset,
        "findings": [*map(asdict, check(prompt))],
        "prompt": prompt,
        "families": family_names(),
    }


async def _announce_changes(server: PromptServer) -> None:
    announced = _status(_EVENT_TIMELINE_SECONDS)
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        try:
            if (status := _status(_EVENT_TIMELINE_SECONDS)) != announced:
                announced = status
                server.send_sync("splitreel.status", status)
        except Exception:  # nobody awaits this task, so it would end without a word
            logger.exception("Splitreel could not read its workers' status")


def _status(timeline_seconds: float) -> dict[str, Any]:
    latest_first = sorted(executors.all_executors(), key=lambda executor: -executor.used_at)
    pools = [_pool(executor, timeline_seconds) for executor in latest_first if executor.starts]
    return {"pools": pools, "running": _is_running()}


def _pool(executor: Executor, timeline_seconds: float) -> dict[str, Any]:
    status = executor.status()
    # Counted back from the last work, not from now, so that a finished run stays on show.
    end = max((worker["timeline"][-1][1] for worker in status["workers"] if worker["timeline"]), default=0.0)
    return {
        **{name: status[name] for name in _POOL_FIELDS},
        "last_error": {"text": error, "time": status["last_error_at"]} if (error := status["last_error"]) else None,
        "workers": [_worker(worker, end - timeline_seconds) for worker in status["workers"]],
    }


def _worker(status: dict[str, Any], since: float) -> dict[str, Any]:
    return {
        **{name: status[name] for name in _WORKER_FIELDS},
        "memory": round(status["memory"], -6),  # finer than this, an idle worker would never stop making events
        "timeline": [[round(number, 2) for number in span] for span in status["timeline"] if span[1] > since],
    }
