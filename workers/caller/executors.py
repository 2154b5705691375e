"""Every executor of this process, keyed by devices, so that a launcher that runs again finds its workers."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import ctrl_c, kept_speeds
from .app_hooks import current_hooks, is_in_background
from .config import DeviceSet, ParallelConfig
from .executor import Executor

# ComfyUI drops a node's output before it runs the node again, so a model without a user may soon have one.
_UNUSED_MODEL_SECONDS = 60
_EMPTY_POOL_SECONDS = 300
_SWEEP_SECONDS = 5

_executors: dict[DeviceSet, Executor] = {}
_lock = threading.Lock()


def executor_for(device_set: DeviceSet) -> Executor:
    with _lock:
        if not _executors:
            current_hooks().expect_workers()
            threading.Thread(target=_sweep, name="splitreel-sweep", daemon=True).start()
            atexit.register(stop_workers)
        if device_set not in _executors:
            _executors[device_set] = Executor(device_set)
        return _executors[device_set]


def all_executors() -> list[Executor]:
    with _lock:
        return list(_executors.values())


@contextmanager
def turn_of(executor: Executor) -> Iterator[None]:
    """Wait for the executor's present job, which has deadlines of its own, and keep others out."""
    with ctrl_c.held_back():
        _wait_for_turn(executor)
        try:
            yield
        finally:
            executor.used_at = time.monotonic()
            _end_turn(executor)


def _end_turn(executor: Executor) -> None:
    executor.turn.release()
    _release_if_due(executor)


def _release_if_due(executor: Executor) -> None:
    """If someone else has the turn, the release is theirs to make as that ends."""
    while executor.is_due_release and executor.turn.acquire(blocking=False):
        try:
            executor.is_due_release = False
            executor.drop()
        finally:
            executor.turn.release()


def _wait_for_turn(executor: Executor) -> None:
    is_job = not is_in_background()
    executor.num_waiting += is_job
    try:
        if is_job:
            finish_ahead(executor)
        while not executor.turn.acquire(timeout=0.05):
            current_hooks().check_interrupt()
    finally:
        executor.num_waiting -= is_job


def finish_ahead(executor: Executor, check: Callable[[], None] | None = None) -> None:
    """Wait for the executor's work in the background, whose jobs have their deadlines."""
    while executor.ahead and executor.ahead[0].is_alive():
        executor.ahead[0].join(0.05)
        (check or current_hooks().check_interrupt)()


@contextmanager
def running(parallel_config: ParallelConfig) -> Iterator[Executor]:
    """Start the workers now, and stop them when the last such block ends."""
    executor = executor_for(parallel_config.device_set())
    executor.tell_of(parallel_config)
    executor.add_user("", 1)
    try:
        with turn_of(executor):
            start(executor)
        yield executor
    finally:
        executor.add_user("", -1)
        if executor.users[""] == 0:
            executor.stop()


def start(executor: Executor) -> None:
    """Start an executor's workers, if they are not running. Hold its turn."""
    cluster = executor.device_set.cluster
    if cluster and executor.live_pool is None:  # a host's workers serve one pool at a time
        for other in all_executors():
            if other is not executor and other.device_set.cluster and other.device_set.cluster.port == cluster.port:
                other.stop()
    executor.ready_pool()


def free_gpu(
    gpu: int, num_bytes: int | None, but: Executor | None = None, short: Callable[[], bool] = lambda: True
) -> None:
    """Ask idle workers on one of the caller's GPUs to make room there, as long as memory is `short`."""
    for executor in all_executors():
        if executor.ahead and gpu in executor.device_set.gpus and gpu not in executor.ahead[1] and short():
            _cut_short(executor)
    for executor in _idle_executors():
        if executor is not but and gpu in executor.device_set.gpus and executor.live_pool and short():
            executor.offload(gpu, num_bytes)


def holds_models(gpu: int) -> bool:
    """Whether any workers have a model on that GPU of the caller's."""
    pools = (executor.live_pool for executor in all_executors() if gpu in executor.device_set.gpus)
    return any(pool and pool.models for pool in pools)


def release_models() -> None:
    """Release every model: at once on idle workers, and on others after their present job. The next call reloads."""
    for executor in all_executors():
        _cut_short(executor)
        executor.is_due_release = True
        _release_if_due(executor)


def measure_again() -> None:
    """Forget this machine's kept speeds. Each pool measures them before its next job. Never waits for one."""
    kept_speeds.forget()
    for executor in all_executors():
        executor.measure_again()


def stop_workers() -> None:
    for executor in all_executors():
        executor.stop()


def status() -> list[dict[str, Any]]:
    """Plain data on every pool, the most recently used first. Never waits for a job."""
    return [executor.status() for executor in sorted(all_executors(), key=lambda executor: -executor.used_at)]


def _cut_short(executor: Executor) -> None:
    executor.num_waiting += 1
    try:
        finish_ahead(executor, lambda: None)
    finally:
        executor.num_waiting -= 1


def _idle_executors() -> Iterator[Executor]:
    for executor in all_executors():
        if executor.live_pool and executor.turn.acquire(blocking=False):
            try:
                yield executor
            finally:
                _end_turn(executor)


def _sweep() -> None:
    while True:
        time.sleep(_SWEEP_SECONDS)
        latest = max(all_executors(), key=lambda executor: executor.used_at)
        for executor in all_executors():
            unused = executor.unused(_UNUSED_MODEL_SECONDS)
            if unused and executor.turn.acquire(blocking=False):
                try:
                    executor.drop(unused)
                finally:
                    _end_turn(executor)
            pool, idle = executor.live_pool, time.monotonic() - executor.used_at
            wanted = (
                executor is latest
                or executor.turn.locked()
                or any(count > 0 for count in list(executor.users.values()))
            )
            if pool and not wanted and idle > _EMPTY_POOL_SECONDS:
                executor.stop()
