"""Every crew of this process, keyed by devices, so that a launcher that runs again finds its workers."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .app_hooks import current_host
from .config import Placement, Team
from .executor import Crew

# ComfyUI drops a node's output before it runs the node again, so a model without a user may soon have one.
_UNUSED_MODEL_SECONDS = 60
_EMPTY_POOL_SECONDS = 300
_SWEEP_SECONDS = 5

_crews: dict[Team, Crew] = {}
_lock = threading.Lock()


def crew_for(team: Team) -> Crew:
    with _lock:
        if not _crews:
            threading.Thread(target=_sweep, name="splitreel-sweep", daemon=True).start()
            atexit.register(stop_workers)
        if team not in _crews:
            _crews[team] = Crew(team)
        return _crews[team]


def all_crews() -> list[Crew]:
    with _lock:
        return list(_crews.values())


@contextmanager
def turn_of(crew: Crew) -> Iterator[None]:
    """Wait for the crew's present job, which has deadlines of its own, and keep others out."""
    while not crew.turn.acquire(timeout=0.05):
        current_host().check_interrupt()
    try:
        yield
    finally:
        crew.used_at = time.monotonic()
        crew.turn.release()


@contextmanager
def running(placement: Placement) -> Iterator[Crew]:
    """Start the workers now, and stop them when the last such block ends."""
    crew = crew_for(placement.team())
    crew.tell_of(placement)
    crew.add_user("", 1)
    try:
        with turn_of(crew):
            start(crew)
        yield crew
    finally:
        crew.add_user("", -1)
        if crew.users[""] == 0:
            crew.stop()


def start(crew: Crew) -> None:
    """Hold the crew's turn."""
    cluster = crew.team.cluster
    if cluster and crew.live_pool is None:  # a host's workers serve one pool at a time
        for other in all_crews():
            if other is not crew and other.team.cluster and other.team.cluster.port == cluster.port:
                other.stop()
    crew.ready_pool()


def free_gpu(
    gpu: int, num_bytes: int | None, but: Crew | None = None, short: Callable[[], bool] = lambda: True
) -> None:
    """Ask idle workers on one of the caller's GPUs to make room there, as long as memory is `short`."""
    for crew in _idle_crews():
        if crew is not but and gpu in crew.team.gpus and crew.live_pool and short():
            crew.offload(gpu, num_bytes)


def release_models() -> None:
    """Release every model on idle workers. The workers stay, and reload what the next call needs."""
    for crew in _idle_crews():
        crew.drop()


def stop_workers() -> None:
    for crew in all_crews():
        crew.stop()


def status() -> list[dict[str, Any]]:
    """Plain data on every pool, the most recently used first. Never waits for a job."""
    return [crew.status() for crew in sorted(all_crews(), key=lambda crew: -crew.used_at)]


def _idle_crews() -> Iterator[Crew]:
    for crew in all_crews():
        if crew.live_pool and crew.turn.acquire(blocking=False):
            try:
                yield crew
            finally:
                crew.turn.release()


def _sweep() -> None:
    while True:
        time.sleep(_SWEEP_SECONDS)
        latest = max(all_crews(), key=lambda crew: crew.used_at)
        for crew in all_crews():
            unused = crew.unused(_UNUSED_MODEL_SECONDS)
            if unused and crew.turn.acquire(blocking=False):
                try:
                    crew.drop(unused)
                finally:
                    crew.turn.release()
            pool, idle = crew.live_pool, time.monotonic() - crew.used_at
            wanted = crew is latest or crew.turn.locked() or any(count > 0 for count in list(crew.users.values()))
            if pool and not wanted and idle > _EMPTY_POOL_SECONDS:
                crew.stop()
