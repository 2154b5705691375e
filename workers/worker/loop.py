"""The worker loop. It is the same beside the caller and on another host.

The main thread runs jobs one at a time. A listener takes cancels while it is busy, and a heartbeat reports on it.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ...parallel import memory
from ...parallel.attention.chooser import Kernels
from ...parallel.channel import Address, Channel, connect
from ...parallel.group import Group
from ...parallel.links import Link, open_links
from ...parallel.packet import Packet, map_leaves
from ...parallel.shared_link import open_shared_links
from ...parallel.timings import Timing
from ...parallel.topology import Topology
from .. import protocol
from ..protocol import Deadlines
from . import profile
from .cancel import Cancelled, CancelToken
from .context import WorkerContext
from .model_cache import ModelCache

_BEAT_SECONDS = 0.25
_IDLE_SECONDS = 1.0


def serve_locally(address: Address, token: str, rank: int, gpu: int | None) -> None:
    channel = connect(address, Deadlines().start)
    channel.send(protocol.Hello(token=token, rank=rank))
    Worker(channel, torch.device("cpu") if gpu is None else torch.device("cuda", gpu), lambda: os._exit(0)).serve()


class Worker:
    def __init__(
        self,
        channel: Channel,
        device: torch.device,
        leave: Callable[[], Any],
        roots: list[str] | None = None,
        host_settings: Mapping[str, Any] | None = None,
    ) -> None:
        """`leave` ends or replaces this process. It is called from another thread once the caller is gone."""
        self._channel, self._device, self._leave = channel, device, leave
        self._roots, self._host_settings = roots, host_settings or {}
        self._inbox: queue.SimpleQueue[tuple[protocol.Job, CancelToken]] = queue.SimpleQueue()
        self._token = CancelToken()
        self._group = Group.alone(device)
        self._topology: Topology | None = None
        self._sharers = 1
        self._models = ModelCache(device)
        self._kernels: dict[str, Kernels] = {}
        self._kernel_order: list[str] = []
        self._host_links: dict[str, float] = {}
        self._kernels_used: dict[str, None] = {}
        self._state: protocol.State = "starting"
        self._job_number = -1
        self._idle = False  # the present job has left this rank out
        self._timed_from: Timing | None = None  # with the clock and the waits as they stood then

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, name="splitreel-listen", daemon=True).start()
        threading.Thread(target=self._beat, name="splitreel-beat", daemon=True).start()
        while True:
            self._channel.send(self._answer(*self._next_job()))
            self._state = "idle"
            # After an error that all ranks shared, transfers may still be in flight. If it was not shared, the caller
            # ends this process; until then a lost peer is no news.
            try:
                self._group.traffic.drain()
            except RuntimeError:
                time.sleep(Deadlines().silence)
                self._leave()

    def _next_job(self) -> tuple[protocol.Job, CancelToken]:
        """Between sampling steps the cached memory is about to be used again; afterwards others need it."""
        with contextlib.suppress(queue.Empty):
            return self._inbox.get(timeout=_IDLE_SECONDS)
        torch.cuda.empty_cache()  # it opens no context where there is none
        return self._inbox.get()

    def _listen(self) -> None:
        token = CancelToken()
        try:
            while True:
                message = self._channel.receive()
                if isinstance(message, protocol.Cancel):
                    self._channel.send(protocol.Held(message.job, token.hold()))
                elif isinstance(message, protocol.StopAt):
                    token.stop_at(message.checkpoint)
                elif isinstance(message, protocol.Job):
                    token = CancelToken()
                    self._inbox.put((message, token))
                del message
        except OSError:
            pass
        except Exception:
            traceback.print_exc()
        self._leave()

    def _beat(self) -> None:
        heard, heard_at = 0, time.monotonic()
        while True:
            traffic, now = self._group.traffic, time.monotonic()
            with contextlib.suppress(RuntimeError):  # the job reports an error inside CUDA
                traffic.settle()
            since = traffic.waiting_since
            beat = protocol.Beat(
                job=self._job_number,
                state="waiting" if since is not None or traffic.stream_is_waiting else self._state,
                progress=self._token.passed + sum(list(traffic.collectives.values())),
                wait_seconds=traffic.wait_seconds + (now - since if since is not None else 0.0),
                memory=memory.used_bytes(self._device) if self._topology else 0,
            )
            self._channel.send(beat)
            if self._channel.bytes_received != heard:
                heard, heard_at = self._channel.bytes_received, now
            elif self._roots is not None and now - heard_at > Deadlines().silence:  # a cut link closes no socket
                self._leave()
            time.sleep(_BEAT_SECONDS)

    def _answer(self, job: protocol.Job, token: CancelToken) -> Packet:
        self._token, self._job_number = token, job.number
        self._state, self._idle, self._timed_from = "busy", False, None
        self._group.traffic.reset()
        self._kernels_used.clear()
        start, failure = time.monotonic(), None
        try:
            with torch.inference_mode():
                result = self._run(job.request)
            self._group.traffic.drain()
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
                self._group.traffic.settle()
            return self._reply(start, result, None)
        except Cancelled:
            pass
        except (Exception, SystemExit) as error:
            signs = memory.is_out_of_memory(error), memory.is_device_fault(error)
            failure = protocol.Failure(type(error).__name__, str(error), traceback.format_exc(), *signs)
        with contextlib.suppress(RuntimeError):  # after an error inside CUDA; the reply must still tell of it
            memory.give_back(self._device)
        return self._reply(start, None, failure)

    def _reply(self, start: float, result: object, failure: protocol.Failure | None) -> Packet:
        traffic = self._group.traffic
        cost = protocol.Cost(
            seconds=time.monotonic() - start,
            wait_seconds=traffic.wait_seconds,
            collectives=traffic.collectives,
            bytes_sent=traffic.bytes_sent,
            uploaded_bytes=traffic.uploaded_bytes,
            checkpoints=self._token.passed,
            peak_bytes=memory.peak_bytes(self._device) if self._topology else 0,
        )
        account = traffic.sent, traffic.received, self._models.missing_bytes(), list(self._kernels_used), cost
        timing = Timing()
        if then := self._timed_from:
            timing = Timing(then.expected, time.monotonic() - then.seconds, traffic.wait_seconds - then.waited)
        return Packet(protocol.Reply(self._job_number, result, failure, self._idle, *account, timing))

    def _start_timing(self, expected: float) -> None:
        self._timed_from = Timing(expected, time.monotonic(), self._group.traffic.wait_seconds)

    def _run(self, request: protocol.Request) -> object:
        if isinstance(request, protocol.Join):
            return self._join(request)
        if isinstance(request, protocol.Profile):
            assert self._topology is not None
            topology = self._measure(self._topology.hosts, request.tells_alike_apart)
            return self._use(topology, profile.fastest_kernels(self._device))
        if isinstance(request, protocol.UseSpeeds):
            return self._use(request.topology, request.kernels)
        if isinstance(request, protocol.Call):
            return self._call(request)
        if isinstance(request, protocol.Import):
            self._state = "loading"
            ctx = replace(WorkerContext.alone(self._device), roots=self._roots, host_settings=self._host_settings)
            self._models.import_runner(ctx, request.factory, request.source)
        elif isinstance(request, protocol.Drop):
            self._models.drop(request.keys)
        elif request.gpu is None or (self._roots is None and request.gpu == self._device.index):
            memory.give_back(self._device)  # what is only cached counts as free here, but not for other processes
            self._models.make_room(request.num_bytes)
        return None

    def _join(self, join: protocol.Join) -> protocol.WorkerFacts:
        self._state, self._sharers = "starting", join.sharers
        device, size = self._device, len(join.hosts)
        logging.basicConfig(level=logging.WARNING, format=f"[Splitreel rank {join.rank}] %(message)s", force=True)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        links: tuple[Link, Link] | None = None
        if join.region:
            links = open_shared_links(join.region, join.rank, size, device)
        elif join.store:
            store = dist.TCPStore(*join.store, timeout=timedelta(seconds=Deadlines().start), use_libuv=False)
            address = join.address or self._channel.socket.getsockname()[0]
            links = open_links(join.backend, store, join.rank, size, address, device)
        if links:
            self._group = Group(links[0], range(size), join.rank, device, weights_link=links[1])
            profile.check_exchange(self._group)
            profile.check_exchange(self._group.for_weights())
        return self._use(self._measure(join.hosts), [kernel.name for kernel in profile.willing_kernels(device)])

    def _measure(self, hosts: Sequence[str], tells_alike_apart: bool = False) -> Topology:
        topology = profile.measure(self._group, hosts, self._sharers, tells_alike_apart)
        self._host_links = profile.host_links(self._group, topology)
        return topology

    def _use(self, topology: Topology, kernels: list[str]) -> protocol.WorkerFacts:
        self._topology, self._kernel_order, self._kernels = topology, kernels, {}
        return protocol.WorkerFacts(
            link=self._group.link.name if self._group.link else "none",
            topology=topology,
            host_links=self._host_links,
            kernels=kernels,
            kernel=self._chooser("auto").choose(replace(profile.usual_need(self._device), lse=True))[1],
            name=profile.device_name(self._device),
            total_memory=memory.total_bytes(self._device),
        )

    def _call(self, call: protocol.Call) -> object:
        assert self._topology is not None
        sent = replace(call.arguments, values=map_leaves(call.arguments.values, self._read_pipe))
        arguments, number = self._models.restore_arguments(call.key, sent), self._job_number
        memory.leave_free(call.reserve_bytes)
        if call.drop:
            self._models.drop(call.drop)
        ctx = WorkerContext(
            self._group,
            self._topology,
            self._chooser(call.kernel),
            call.weights,
            call.layout,
            self._sharers,
            self._roots,
            self._host_settings,
            number=number,
            check_cancelled=self._token.check_cancelled,
            emit=lambda value: self._channel.send(protocol.Piece(number, value)),
            note=lambda topic, text: self._channel.send(protocol.Note(topic, text)) if self._group.rank == 0 else None,
            make_room=lambda num_bytes: self._models.make_room(num_bytes * self._sharers, but=call.key),
            start_timing=self._start_timing,
        )
        if call.method.startswith("_"):
            raise ValueError(f"{call.method} is not a public method")
        self._state = "busy" if call.key in self._models else "loading"
        runner = self._models.get(call.key, ctx, call.factory, call.source)
        self._state = "busy"
        memory.reset_peak(self._device)
        try:
            return getattr(runner, call.method)(ctx, **arguments)
        finally:
            self._idle = ctx.idle
            self._models.check_files(call.key, ctx)

    def _read_pipe(self, leaf: object) -> object:
        if not isinstance(leaf, protocol.OnPipe):
            return leaf
        if self._roots is not None:
            raise ValueError("A worker takes code only from the process that started it.")
        return sys.stdin.buffer.read(leaf.size)

    def _chooser(self, override: str) -> Kernels:
        if override not in self._kernels:
            self._kernels[override] = Kernels(
                override, measured=self._kernel_order, report=self._kernels_used.setdefault
            )
        return self._kernels[override]
