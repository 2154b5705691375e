"""The workers of one device set over time: a pool, and a fresh one whenever that has failed."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from ...parallel.links import NCCL_WITHOUT_P2P, SHARED, usable_backends, why_unlinkable
from ..protocol import Cost, Drop, Offload, Profile
from . import kept_speeds
from .app_hooks import is_in_background
from .clusters import MAIN_HOST
from .config import DeviceSet, ParallelConfig
from .errors import WorkerError, stopped
from .input_cache import InputCache
from .kept_speeds import Speeds
from .pool import Pool

logger = logging.getLogger("splitreel")

_PROFILE_BYTES = 10**9  # of a device, for measuring it


class Executor:
    def __init__(self, device_set: DeviceSet) -> None:
        self.device_set = device_set
        self.turn = threading.Lock()  # held for the length of a job
        self.num_waiting = 0  # jobs that want `turn`, apart from work in the background
        self.ahead: tuple[threading.Thread, Sequence[int]] | None = None  # such work, and the GPUs that it keeps off
        self.is_barred = False  # the user has stopped the workers, for the rest of the caller's present run
        self.is_due_release = False  # of all models, as soon as `turn` is free
        self.pool: Pool | None = None
        self.input_caches: dict[str, InputCache] = {}
        self.users: Counter[str] = Counter()  # live handles per runner; "" counts holds on the workers themselves
        self.unused_since: dict[str, float] = {}
        self.used_at = time.monotonic()
        self.notes: dict[str, str] = {}
        self.times_noted: Counter[str] = Counter()  # by topic
        self.last_error, self.last_error_at = "", 0.0
        self.seconds = self.wait_seconds = 0.0  # over all calls: the slowest rank's time, and the mean wait
        self.starts = self.loads = self.calls = 0
        self.calls_by_workers: Counter[int] = Counter()  # by how many of them took part
        self.recent_costs: deque[list[Cost]] = deque(maxlen=256)  # by call, then by rank
        self._backends: list[str] | None = None  # from the one that last worked on
        self._is_asked_to_measure = False
        self._doubt_from_start: str | None = None

    @property
    def live_pool(self) -> Pool | None:
        pool = self.pool
        return pool if pool is not None and pool.failure is None else None

    def missing_bytes(self, key: str, gpu: int | None) -> int | None:
        """The weights of a runner that its workers on a device have yet to bring there; None if it is not loaded."""
        pool = self.live_pool
        if pool is None or key not in pool.models:
            return None
        local = zip(pool.workers, self.device_set.local, strict=False)
        return sum(worker.missing_bytes.get(key, 0) for worker, device in local if device.gpu == gpu)

    def ready_pool(self) -> Pool:
        """The pool, started if need be, and planning with this machine's kept speeds. Hold `turn`."""
        pool = self.live_pool or self._new_pool()
        if not pool.has_true_profile:
            self._settle_speeds(pool)
        return pool

    def measure_again(self) -> None:
        """From any thread. It happens before the next job."""
        self._is_asked_to_measure = True
        self._doubt_speeds(None)
        if pool := self.live_pool:
            pool.has_true_profile = False

    def judge_speeds(self, pool: Pool) -> None:
        """After a call whose layout followed the kept speeds."""
        if pool.has_true_profile:
            self._doubt_speeds(kept_speeds.doubt_from_steps(pool.paces) or self._doubt_from_start)

    def _settle_speeds(self, pool: Pool) -> None:
        description, at_start = kept_speeds.describe(pool.workers), pool.speeds
        if not self._is_asked_to_measure and (kept := kept_speeds.load(description, at_start)):
            pool.use_speeds(kept)
            self._doubt_from_start = kept_speeds.doubt_from_start(kept.topology, at_start.topology)
        elif is_in_background():  # the caller is at work on these devices
            return
        else:
            kept_speeds.keep(description, self._measure(pool))
            self._is_asked_to_measure, self._doubt_from_start = False, None
        pool.has_true_profile = True

    def _measure(self, pool: Pool) -> Speeds:
        """Steps that were far off know the ranks' proportions better than any test does."""
        before, slowdowns = pool.speeds.topology, pool.paces.slowdowns
        if pool.models:
            pool.execute([Offload(None, _PROFILE_BYTES)])
        pool.learn_facts([Profile(tells_alike_apart=self._is_asked_to_measure)])
        topology, kernels = pool.speeds
        if slowdowns:
            shown = before.slowed(slowdowns).speeds
            factors = [now / speed for now, speed in zip(topology.speeds, shown, strict=True)]
            topology = topology.slowed([factor / min(factors) for factor in factors])
        pool.use_speeds(Speeds(topology, kernels))
        return pool.speeds

    def _doubt_speeds(self, doubt: str | None) -> None:
        if doubt is None:
            self.notes.pop("speeds", None)
        elif "speeds" in self.notes:  # its figure changes with every step, which is no news for the log
            self.notes["speeds"] = doubt
        else:
            self.note("speeds", doubt)

    def _new_pool(self) -> Pool:
        """On the first backend that passes the start-up check."""
        if self.is_barred:
            raise stopped()
        self.input_caches.clear()
        backends, failed, cause = self._backends or usable_backends(), "", ""
        while True:
            self.starts += 1
            logger.info("Splitreel: starting %d worker(s) on %s", self.device_set.size, self.device_set)
            pool = self.pool = Pool(self.device_set, self.note, self.record_error)
            try:
                pool.start(backends)
                break
            except WorkerError as error:
                if (
                    pool.was_stopped
                    or pool.backend not in backends[:-1]
                    or (pool.backend == SHARED and why_unlinkable())
                ):
                    raise
                failed = failed or ("shared memory" if pool.backend == SHARED else "NCCL")
                backends, cause = backends[backends.index(pool.backend) + 1 :], error.cause
        if cause:
            self._backends, is_nccl = backends, pool.backend == NCCL_WITHOUT_P2P
            remedy = "it runs with NCCL_P2P_DISABLE=1" if is_nccl else "data goes through host memory"
            self.note("backend", f"{failed} failed its start-up check, so {remedy} ({cause})")
        return pool

    def note(self, topic: str, text: str) -> None:
        self.times_noted[topic] += 1
        if self.notes.get(topic) != text:
            self.notes[topic] = text
            logger.info("Splitreel %s: %s", topic, text)

    def tell_of(self, parallel_config: ParallelConfig) -> None:
        """Warn, once, if `parallel_config` gets fewer workers than it seems to ask for."""
        notice = parallel_config.notice()
        if notice and self.notes.get("devices") != notice:
            self.notes["devices"] = notice
            logger.warning("Splitreel: %s.", notice)

    def record_error(self, error: WorkerError) -> None:
        if error.cause != stopped().cause:
            self.last_error, self.last_error_at = str(error), time.time()

    def forget_error(self) -> None:
        self.last_error, self.last_error_at = "", 0.0

    def record_call(self, costs: list[Cost]) -> None:
        self.recent_costs.append(costs)
        self.seconds += max(cost["seconds"] for cost in costs)
        self.wait_seconds += sum(cost["wait_seconds"] for cost in costs) / len(costs)

    def add_user(self, key: str, change: int) -> None:
        """Count a handle in or out. The garbage collector may call this at any point, so it takes no lock."""
        self.users[key] += change
        self.unused_since[key] = time.monotonic()

    def unused(self, seconds: float) -> list[str]:
        """Runners that no handle has referred to for so long."""
        pool, now = self.live_pool, time.monotonic()
        keys = pool.models if pool else []
        return [key for key in keys if self.users[key] <= 0 and now - self.unused_since.get(key, 0.0) >= seconds]

    def forget(self, keys: list[str]) -> None:
        for key in keys:
            self.input_caches.pop(key, None)

    def drop(self, keys: list[str] | None = None) -> None:
        """Release these runners, or all. Hold `turn`."""
        keys = list(self.input_caches) if keys is None else keys
        self.forget(keys)
        if keys:
            self._tidy(Drop(keys))

    def offload(self, gpu: int | None = None, num_bytes: int | None = None) -> None:
        """Have the workers on a GPU, or all, free so many bytes, or all that they can. Hold `turn`."""
        self._tidy(Offload(gpu, num_bytes))

    def stop(self) -> None:
        """End the workers, from any thread. A running job fails, and the next one starts new workers."""
        if pool := self.live_pool:
            pool.end()

    def status(self) -> dict[str, Any]:
        pool = self.live_pool
        facts = pool.workers[0].facts if pool else None
        speeds = {name: getattr(facts.topology, name) if facts else None for name in ("bandwidth", "host_bandwidth")}
        cluster, links = self.device_set.cluster, facts.host_links if facts else {}
        hosts = [(MAIN_HOST, len(self.device_set.local)), *(cluster.hosts if cluster else ())]
        return {
            "devices": str(self.device_set),
            "state": "stopped" if not pool else "starting" if not pool.ready else "busy" if pool.busy else "idle",
            "link": facts.link if facts else "",
            # Bytes per second inside a host and between hosts; None where there is no such link.
            **{name: None if speed == float("inf") else speed for name, speed in speeds.items()},
            "hosts": [{"name": name, "workers": count, "bandwidth": links.get(name)} for name, count in hosts],
            "notes": {**({"kernel": facts.kernel} if facts else {}), **self.notes},
            "last_error": self.last_error,
            "last_error_at": self.last_error_at,
            "seconds": self.seconds,
            "wait_seconds": self.wait_seconds,
            "models": len(pool.models) if pool else 0,
            "starts": self.starts,
            "loads": self.loads,
            "calls": self.calls,
            "workers": [worker.status(pool.busy) for worker in pool.workers] if pool else [],
        }

    def _tidy(self, request: Drop | Offload) -> None:
        if pool := self.live_pool:
            try:
                pool.execute([request], interruptible=False)
            except WorkerError as error:  # ending the workers frees their memory just as well
                pool.end(error.copy())
