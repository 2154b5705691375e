"""Starting workers and loading models in the background, while the caller does something else."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..protocol import Import
from . import executors
from .app_hooks import BACKGROUND_THREAD
from .errors import WorkerError
from .executor import Executor

logger = logging.getLogger("splitreel")


@dataclass
class _Progress:
    """Of one executor's work in the background."""

    is_loading: bool = False
    is_called_off: bool = False


_progress: dict[Executor, _Progress] = {}
_lock = threading.Lock()


def start_workers(executor: Executor, libraries: tuple[str, Any] | None = None) -> None:
    """`libraries` are the factory and the source of a runner, whose imports the workers then make too."""

    def start() -> None:
        with executors.turn_of(executor):
            pool = executor.ready_pool()
            if libraries:
                pool.execute([Import(*libraries)])

    if executor.live_pool is None:
        run(executor, start, executor.device_set.gpus, loads=False)


def run(executor: Executor, work: Callable[[], None], untouched_gpus: Sequence[int], loads: bool = True) -> None:
    """Do `work` after any earlier such work. A cluster gets none, or absent hosts would be waited for twice."""
    earlier, progress = executor.ahead, _progress.setdefault(executor, _Progress())

    def do() -> None:
        if earlier:
            earlier[0].join()
        with _lock:
            if progress.is_called_off or (was_busy and not executor.live_pool):  # they failed to start, or were stopped
                return
            progress.is_loading = loads
        try:
            work()
        except (WorkerError, ValueError) as error:
            logger.debug("Splitreel could not work ahead: %s", error)
        finally:
            progress.is_loading = False

    if executor.device_set.cluster is None:
        was_busy = earlier is not None and earlier[0].is_alive()
        thread = threading.Thread(target=do, name=BACKGROUND_THREAD, daemon=True)
        thread.start()
        executor.ahead = thread, untouched_gpus


def call_off() -> None:
    """The work will be done without the workers. Those that are starting go on by themselves, but load nothing.

    A load that has begun holds memory, so its present step is waited for. That wait can be cancelled.
    """
    for executor in executors.all_executors():
        with _lock:
            progress = _progress.pop(executor, _Progress())
            progress.is_called_off = True
        if not progress.is_loading:
            executor.ahead = None
        executor.num_waiting += 1
        try:
            executors.finish_ahead(executor)
        finally:
            executor.num_waiting -= 1
