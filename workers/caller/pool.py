"""One set of worker processes, from its start to its end. A pool that has failed is never used again."""

from __future__ import annotations

import itertools
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ...parallel.links import NCCL_WITHOUT_P2P, SHARED
from ...parallel.packet import Packet
from ...parallel.shared_link import new_region
from ...parallel.timings import Paces
from .. import protocol
from ..protocol import Deadlines, Reply, Request
from .app_hooks import current_hooks
from .clusters import MAIN_HOST
from .config import DeviceSet
from .errors import WorkerError, stopped
from .kept_speeds import Speeds
from .pending_call import PendingCall
from .rendezvous import rendezvous, roster
from .worker_handle import WorkerHandle

_TICK_SECONDS = 0.25
_POLL_SECONDS = 0.05


class Pool:
    """Runs one job at a time. Only `end` and the read-only attributes are for other threads."""

    def __init__(
        self, device_set: DeviceSet, on_note: Callable[[str, str], None], on_failure: Callable[[WorkerError], None]
    ) -> None:
        self.device_set, self._on_note, self._on_failure = device_set, on_note, on_failure
        self.workers = roster(device_set)
        self.deadlines = Deadlines()
        # Only copies are raised: a traceback here would keep the caller's tensors alive.
        self.failure: WorkerError | None = None
        self.backend = ""  # known once all workers have reported
        self.ready = False
        self.has_true_profile = False  # the workers plan with the kept speeds, and not with those of their start
        self.was_stopped = False  # on purpose, and not for a fault
        self.models: list[str] = []
        self.paces = Paces(len(self.workers))
        self._call: PendingCall | None = None
        self._numbers = itertools.count()
        self._interruptible = True
        self._changed = threading.Condition()
        self._store: dist.Store | None = None

    @property
    def busy(self) -> bool:
        call = self._call
        return self.failure is None and (not self.ready or (call is not None and not call.finished))

    def start(self, backends: Sequence[str]) -> None:
        """On the first of `backends` that suits the workers' devices."""
        try:
            rendezvous(self.device_set, self.workers, self.deadlines, self._poll)
            for worker in self.workers:
                worker.excuse_silence()
                threading.Thread(target=self._read, args=(worker,), name="splitreel-read", daemon=True).start()
            threading.Thread(target=self._watch, name="splitreel-watch", daemon=True).start()
            self._join(backends)
        except BaseException as error:
            self.end(error.copy() if isinstance(error, WorkerError) else None)
            raise
        self.ready = True

    def wind_down(self) -> None:
        """Wait for the end of a cancelled job, which may yet change `models`."""
        while self._call is not None and not self._call.finished:
            self._wait(lambda: self._call is None or self._call.finished)

    def submit(self, requests: Sequence[Request], piped: bytes = b"") -> PendingCall:
        """Send one request to every rank, or each its own, once a cancelled job has wound down."""
        self.wind_down()
        number = next(self._numbers)
        packets = [Packet(protocol.Job(number, request)) for request in requests]
        with self._changed, self._all_or_end():
            if self.failure:
                raise self.failure.copy()
            self._call = PendingCall(number, self.workers)
            for worker, packet in zip(self.workers, itertools.cycle(packets)):
                assert worker.channel is not None
                worker.channel.send(packet)
                if piped:
                    worker.pipe(piped)
            return self._call

    def follow(self, call: PendingCall) -> Generator[tuple[int, Any], None, list[Reply]]:
        """Yield (rank, piece) as ranks emit them, then return the replies. Leaving early cancels the job."""
        try:
            while True:
                self._wait(lambda: bool(call.pieces) or call.finished)
                finished = call.finished
                while call.pieces:
                    yield call.pieces.popleft()
                if finished:
                    break
        finally:
            self.cancel(call)
        if error := call.error():
            raise error
        replies = [call.replies[worker.rank] for worker in self.workers]
        with self._changed:
            self._call = None
        self.paces.observe([reply.timing for reply in replies])
        return replies

    def execute(self, requests: Sequence[Request], interruptible: bool = True) -> list[Reply]:
        """Run a job that emits nothing. Housekeeping is not `interruptible`: a cancel is meant for something else."""
        self._interruptible = interruptible
        try:
            following = self.follow(self.submit(requests))
            while True:
                next(following)
        except StopIteration as end:
            return end.value
        finally:
            self._interruptible = True

    def cancel(self, call: PendingCall) -> None:
        """Cancel a job, and return at once. The ranks stop at a shared checkpoint, and their replies are dropped."""
        with self._changed, self._all_or_end():
            if not call.finished and call.held is None:
                call.held = {}
                call.pieces.clear()
                self._broadcast(protocol.Cancel(call.number))

    def end(self, failure: WorkerError | None = None) -> None:
        with self._changed:
            if self.failure is None:
                self.failure = failure or stopped()
                self.was_stopped = failure is None
                if failure:
                    self._on_failure(failure)
            for worker in self.workers:
                worker.end()
            self._store = self._call = None
            self.models = []
            self._changed.notify_all()
        for worker in self.workers:
            worker.reap()

    @contextmanager
    def _all_or_end(self) -> Iterator[None]:
        """Around sending to all ranks. If only some hear of a job or a cancel, they wait for the rest for ever."""
        try:
            yield
        except BaseException:
            self.end()
            raise

    def _join(self, backends: Sequence[str]) -> None:
        address = self.device_set.cluster.address if self.device_set.cluster else "127.0.0.1"
        seats = [(worker.host, worker.device) for worker in self.workers]
        hosts, on_gpus = [host for host, _ in seats], all(device.startswith("cuda") for _, device in seats)
        # NCCL refuses two ranks on one GPU. Further hosts have only now said which devices they use.
        possible = {"gloo"}
        if on_gpus and len(set(seats)) == len(seats):
            possible |= {"nccl", NCCL_WITHOUT_P2P}
        if not self.device_set.cluster:
            possible.add(SHARED)
        self.backend = next(each for each in backends if each in possible) if len(seats) > 1 else "none"
        store = None if self.backend in ("none", SHARED) else (address, self._open_store(address))
        with new_region(len(seats)) if self.backend == SHARED else nullcontext("") as region:
            joins = [
                protocol.Join(
                    rank, hosts, self.backend, store, region, address if host == MAIN_HOST else None, seats.count(seat)
                )
                for rank, (host, seat) in enumerate(zip(hosts, seats, strict=True))
            ]
            self.learn_facts(joins)

    def learn_facts(self, requests: Sequence[protocol.Join | protocol.Profile | protocol.UseSpeeds]) -> None:
        for worker, reply in zip(self.workers, self.execute(requests), strict=True):
            worker.facts = reply.result

    @property
    def speeds(self) -> Speeds:
        facts = [worker.facts for worker in self.workers if worker.facts]
        return Speeds(facts[0].topology, [each.kernels for each in facts])

    def use_speeds(self, speeds: Speeds) -> None:
        self.learn_facts([protocol.UseSpeeds(speeds.topology, kernels) for kernels in speeds.kernels])
        self.paces = Paces(len(self.workers))

    def _open_store(self, address: str) -> int:
        """Start the store in which ranks meet, and return its port. Left alone, it would listen on every interface."""
        listener = socket.create_server((address, 0), backlog=128)
        port, timeout = listener.getsockname()[1], timedelta(seconds=self.deadlines.link)
        self._store = dist.TCPStore(
            address, port, None, True, timeout, False, master_listen_fd=listener.detach(), use_libuv=False
        )
        return int(port)

    def _poll(self) -> None:
        if self._interruptible:
            current_hooks().check_interrupt()
        if self.failure:
            raise self.failure.copy()

    def _wait(self, done: Callable[[], bool]) -> None:
        while True:
            with self._changed:
                arrived = self._changed.wait_for(lambda: self.failure is not None or done(), _POLL_SECONDS)
            self._poll()
            if arrived:
                return

    def _broadcast(self, message: protocol.Cancel | protocol.StopAt | protocol.Ping) -> None:
        packet = Packet(message)
        for worker in self.workers:
            if worker.channel and self.failure is None:
                worker.channel.send(packet)

    def _read(self, worker: WorkerHandle) -> None:
        assert worker.channel is not None
        try:
            while True:
                self._receive(worker, worker.channel.receive())
        except OSError:
            if self.failure is None:
                self.end(WorkerError(str(worker), *worker.how_it_ended()))
        except Exception as error:
            self.end(WorkerError(str(worker), f"its message could not be taken in ({error!r})"))

    def _receive(self, worker: WorkerHandle, message: protocol.FromWorker) -> None:
        if isinstance(message, protocol.Beat):
            worker.hear(message)
            return
        if isinstance(message, protocol.Note):
            self._on_note(message.topic, message.text)
            return
        with self._changed:
            call = self._call
            if call is None or message.job != call.number:
                return
            if isinstance(message, protocol.Piece) and call.held is None:
                call.pieces.append((worker.rank, message.value))
            elif isinstance(message, protocol.Held) and call.held is not None:
                call.held[worker.rank] = message.passed
                if len(call.held) == len(self.workers) and not call.finished:
                    self._broadcast(protocol.StopAt(max(call.held.values()) + 1))
            elif isinstance(message, Reply):
                call.add_reply(worker.rank, message)
                self.models, worker.missing_bytes = list(message.missing_bytes), message.missing_bytes
                if call.finished and (failure := call.fatal(self.deadlines, False)):
                    self.end(failure)
            self._changed.notify_all()

    def _watch(self) -> None:
        while self.failure is None:
            before = time.monotonic()
            time.sleep(_TICK_SECONDS)
            with self._changed:
                self._check_deadlines(was_suspended=time.monotonic() - before > 2)

    def _check_deadlines(self, was_suspended: bool) -> None:
        """The call must not outlive this check: torch aborts if a daemon thread frees tensors as Python shuts down."""
        call = self._call
        if was_suspended:  # this process itself, so its clocks prove nothing
            for worker in self.workers:
                worker.excuse_silence()
            if call:
                call.excuse_delay()
        if self.device_set.cluster:
            self._broadcast(protocol.Ping())
        failure = self._silence() or (call.fatal(self.deadlines, not self.ready) if call else None)
        if failure and self.failure is None:
            self.end(failure)

    def _silence(self) -> WorkerError | None:
        for worker in self.workers:
            if worker.silent_seconds() > self.deadlines.silence:
                local = worker.process is not None
                advice = "It was stopped or has frozen; try again." if local else "Check that host and the network."
                return WorkerError(str(worker), f"the worker has not answered for {self.deadlines.silence:g} s", advice)
        return None
