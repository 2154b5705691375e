"""What the browser asks for: routes and a websocket event. None of them waits on the loop."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web
from server import PromptServer

from ..comfyui.caller import queueing, status
from ..workers.caller import executors

_tasks: list[asyncio.Task[None]] = []  # the loop itself holds a task only weakly


def install() -> None:
    server = PromptServer.instance
    server.routes.get("/splitreel/status")(_answer_status)
    server.routes.post("/splitreel/free")(_doing(executors.release_models))
    server.routes.post("/splitreel/stop")(_doing(status.stop))
    server.routes.post("/splitreel/measure")(_doing(executors.measure_again))
    server.routes.post("/splitreel/plan")(_answer_plan)
    _tasks.append(server.loop.create_task(status.announce_changes(server)))


async def _answer_status(_request: web.Request) -> web.Response:
    return web.json_response(status.status())


def _doing(action: Callable[[], None]) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handler(request: web.Request) -> web.Response:
        await asyncio.to_thread(action)
        return await _answer_status(request)

    return handler


async def _answer_plan(request: web.Request) -> web.Response:
    try:
        return web.json_response(await asyncio.to_thread(queueing.plan, await request.read()))
    except ValueError as error:  # it may quote a title, and JSON can hold half of a character
        return web.Response(status=400, text=str(error).encode(errors="replace").decode())
