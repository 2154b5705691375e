"""Starting workers and loading models in the background, while the caller does something else."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ..protocol import Import
from . import executors
from .app_hooks import BACKGROUND_THREAD
from .errors import WorkerError
from .executor import Executor

logger = logging.getLogger("splitreel")


def start_workers(executor: Executor, libraries: tuple[str, Any] | None = None) -> None:
    """`libraries` are the factory and the source of a runner, whose imports the workers then make too."""

    def start() -> None:
        with executors.turn_of(executor):
            pool = executor.ready_pool()
            if libraries:
                pool.execute([Import(*libraries)])

    if executor.live_pool is None:
        run(executor, start, executor.device_set.gpus)


def run(executor: Executor, work: Callable[[], None], untouched_gpus: Sequence[int]) -> None:
    """Do `work` after any earlier such work. A cluster gets none, or absent hosts would be waited for twice."""
    earlier = executor.ahead

    def do() -> None:
        if earlier:
            earlier[0].join()
        try:
            if executor.live_pool or not was_busy:  # else they failed to start, or were stopped
                work()
        except (WorkerError, ValueError) as error:
            logger.debug("Splitreel could not work ahead: %s", error)

    if executor.device_set.cluster is None:
        was_busy = earlier is not None and earlier[0].is_alive()
        thread = threading.Thread(target=do, name=BACKGROUND_THREAD, daemon=True)
        thread.start()
        executor.ahead = thread, untouched_gpus
