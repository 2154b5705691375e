"""The caller's weightless handle on a model that lives on the workers."""

from __future__ import annotations

import hashlib
import logging
import weakref
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...parallel.files import require_unchanged, stamps_in
from ...parallel.packet import Packet, map_leaves
from ..protocol import Arguments, Call, Cost, OnPipe
from . import executors
from .app_hooks import current_hooks, is_in_background
from .config import ParallelConfig
from .errors import WorkerError
from .input_cache import InputCache

logger = logging.getLogger("splitreel")


@dataclass(frozen=True)
class PerRank:
    """An argument of which each rank receives only its own value."""

    values: Sequence[Any]


class ModelHandle:
    """`factory` names a ModelRunner class below this package, as "models.some.module:Class", and `source` is its data.

    Handles with the same factory and source share one runner per worker. Nothing starts or loads before the first
    call, and the runner is released some time after its last handle has gone. `weight_bytes` is what it takes of one
    GPU, where known; the caller's own models leave a shared GPU only if that much is not free.
    """

    def __init__(
        self, parallel_config: ParallelConfig, factory: str, source: Any, weight_bytes: int | None = None
    ) -> None:
        self.parallel_config, self._weight_bytes = parallel_config, weight_bytes
        self._factory, self._source, self._files = factory, source, stamps_in(source)
        self.executor = executors.executor_for(parallel_config.device_set())
        self.executor.tell_of(parallel_config)
        identity = Packet([factory, source, parallel_config.weights])
        self._key = hashlib.sha256(identity.header + bytes(identity.payload)).hexdigest()[:20]
        self.executor.add_user(self._key, 1)
        weakref.finalize(self, self.executor.add_user, self._key, -1)
        # Of the last call: each rank's result and cost.
        self.results: list[Any] = []
        self.costs: list[Cost] = []

    @property
    def size(self) -> int:
        return self.executor.device_set.size

    @property
    def is_loaded(self) -> bool:
        pool = self.executor.live_pool
        return pool is not None and self._key in pool.models

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelHandle:
        return self

    def call(
        self, method: str, arguments: dict[str, Any] | None = None, *, working_bytes: int = 0, is_work: bool = True
    ) -> list[Any]:
        """Run `method(ctx, **arguments)` on every rank and return the results by rank, on the CPU.

        Arguments are tensors and plain data, and may hold `Reused` and `Versioned` values, or be `PerRank`. Bytes
        can go only to workers on this host.
        `working_bytes` is the GPU memory that one rank needs beside the weights. A call that only asks about the model
        is not `is_work`: no room is made for it, and it is not counted.
        """
        deque(self.stream(method, arguments, working_bytes=working_bytes, is_work=is_work), maxlen=0)
        results, self.results = self.results, []
        return results

    def stream(
        self, method: str, arguments: dict[str, Any] | None = None, *, working_bytes: int = 0, is_work: bool = True
    ) -> Generator[tuple[int, Any], None, None]:
        """Like `call`, but yields (rank, piece) and leaves `results`. Use `closing`: closing it early cancels."""
        executor, key, parallel_config = self.executor, self._key, self.parallel_config
        is_work = is_work and not is_in_background()
        arguments, piped = _without_bytes(arguments or {})
        if piped and executor.device_set.cluster:
            raise ValueError("Code cannot be sent to another host.")
        files = self._files | stamps_in(arguments)
        with executors.turn_of(executor):
            require_unchanged(files)
            try:
                if is_work:
                    self._make_room(working_bytes)
                executors.start(executor)
                pool = executor.ready_pool()
                pool.wind_down()
                loading = key not in pool.models
                source = self._source if loading else None
                dropped = executor.unused(0) if loading else []
                input_cache = executor.input_caches.get(key, InputCache()).copy()
                weights = (
                    current_hooks().weights_for_auto() if parallel_config.weights == "auto" else parallel_config.weights
                )
                wishes = weights, parallel_config.layout, parallel_config.kernel
                reserve = current_hooks().reserve_bytes()
                requests = [
                    Call(key, self._factory, source, method, each, dropped, *wishes, reserve)
                    for each in _by_rank(input_cache.prepare(arguments), self.size)
                ]
                pending = pool.submit(requests, piped)
                executor.forget(dropped)
                executor.input_caches[key] = input_cache
                executor.loads += loading
                executor.calls += is_work
                if is_work:
                    current_hooks().meanwhile(working_bytes + (self._weight_bytes or 0))
                replies = yield from pool.follow(pending)
            except WorkerError as error:
                if is_in_background():  # the job itself will meet the same error, and report it
                    raise
                require_unchanged(files)  # a file that is cut short kills whoever has it mapped
                executor.record_error(error)
                if error.trace:
                    logger.error("Splitreel worker's traceback:\n%s", error.trace)
                raise
        if kernels := next((reply.kernels for reply in replies if not reply.idle), None):
            executor.note("kernel", " and ".join(kernels))
        self.results = [reply.result for reply in replies]
        self.costs = [reply.cost for reply in replies]
        if is_work:
            executor.record_call(self.costs)
            executor.calls_by_workers[sum(not reply.idle for reply in replies)] += 1
        if parallel_config.layout == "auto":
            executor.judge_speeds(pool)

    def _make_room(self, working_bytes: int) -> None:
        """Workers keep what fits in the memory that they find free, so idle models must leave before they look."""
        gpus = self.executor.device_set.gpus
        for gpu in set(gpus):
            weights = self.executor.missing_bytes(self._key, gpu)
            if weights is None and self._weight_bytes is not None:
                weights = self._weight_bytes * gpus.count(gpu)
            needed = None if weights is None else weights + working_bytes * gpus.count(gpu)
            executors.free_gpu(gpu, needed, but=self.executor)
            current_hooks().make_room(gpu, needed)


def _without_bytes(arguments: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
    """The arguments with `OnPipe` in place of all bytes, and those bytes in order."""
    found: list[bytes] = []

    def set_aside(leaf: Any) -> Any:
        if not isinstance(leaf, bytes):
            return leaf
        found.append(leaf)
        return OnPipe(len(leaf))

    return map_leaves(arguments, set_aside), b"".join(found)


def _by_rank(arguments: Arguments, size: int) -> list[Arguments]:
    """Each rank's arguments, or a single entry where all get the same."""
    dealt = {name: value.values for name, value in arguments.values.items() if isinstance(value, PerRank)}
    owns = [{name: values[rank] for name, values in dealt.items()} for rank in range(size if dealt else 1)]
    return [replace(arguments, values=arguments.values | own) for own in owns]
