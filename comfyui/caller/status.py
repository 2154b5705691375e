"""What the panel shows and its buttons do. Reading the status never waits for a job."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

from server import PromptServer

from ...workers.caller import executors
from ...workers.caller.executor import Executor
from . import run_record

logger = logging.getLogger("splitreel")

_TICK_SECONDS = 0.5
_TIMELINE_SECONDS = 30
# Every client gets every event, so an event holds only the timeline's end. The panel keeps the rest.
_EVENT_TIMELINE_SECONDS = 4
_POOL_FIELDS = ("devices", "state", "link", "bandwidth", "host_bandwidth", "hosts", "notes", "models")
_WORKER_FIELDS = ("rank", "host", "device", "name", "state", "total_memory")


def status(timeline_seconds: float = _TIMELINE_SECONDS) -> dict[str, Any]:
    latest_first = sorted(executors.all_executors(), key=lambda executor: -executor.used_at)
    pools = [_pool(executor, timeline_seconds) for executor in latest_first if executor.starts]
    run = run_record.latest
    return {"pools": pools, "running": bool(run and run.is_running), "run": run and run.record}


def stop() -> None:
    """A prompt that is still on its way to the workers must not start them again."""
    for executor in executors.all_executors() if run_record.running() else ():
        executor.is_barred = True
    executors.stop_workers()


async def announce_changes(server: PromptServer) -> None:
    announced = status(_EVENT_TIMELINE_SECONDS)
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        try:
            if (present := status(_EVENT_TIMELINE_SECONDS)) != announced:
                announced = present
                server.send_sync("splitreel.status", present)
        except Exception:  # nobody awaits this task, so it would end without a word
            logger.exception("Splitreel could not read its workers' status")


def _pool(executor: Executor, timeline_seconds: float) -> dict[str, Any]:
    pool, run = executor.status(), run_record.running()
    # Counted back from the last work, not from now, so that a finished run stays on show.
    end = max((worker["timeline"][-1][1] for worker in pool["workers"] if worker["timeline"]), default=0.0)
    workers = [_worker(worker, end - timeline_seconds) for worker in pool["workers"]]
    if pool["state"] == "idle" and run and executor.used_at > run.began:  # between two calls of the running prompt
        pool["state"] = "busy"
        workers = [worker | {"state": "waiting"} for worker in workers]
    return {
        **{name: pool[name] for name in _POOL_FIELDS},
        "last_error": {"text": error, "time": pool["last_error_at"]} if (error := pool["last_error"]) else None,
        "workers": workers,
    }


def _worker(worker: dict[str, Any], since: float) -> dict[str, Any]:
    return {
        **{name: worker[name] for name in _WORKER_FIELDS},
        "memory": round(worker["memory"], -6),  # finer than this, an idle worker would never stop making events
        "timeline": [[round(number, 2) for number in span] for span in worker["timeline"] if span[1] > since],
    }
