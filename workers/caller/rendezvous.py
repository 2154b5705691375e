"""Gathering a pool's workers: starting those on this host, and admitting those that other hosts offer."""

from __future__ import annotations

import hmac
import os
import secrets
import select
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import cast

from ...parallel.channel import Channel, listen_locally
from ..protocol import Admission, Deadlines, Hello, Ping, versions
from .clusters import Cluster
from .config import DeviceSet
from .errors import WorkerError
from .spawn import spawn
from .worker_handle import WorkerHandle

_HELLO_BYTES = 1 << 16
_HELLO_SECONDS = 5


def roster(device_set: DeviceSet) -> list[WorkerHandle]:
    workers = [WorkerHandle(rank, str(device)) for rank, device in enumerate(device_set.local)]
    for host, count in device_set.cluster.hosts if device_set.cluster else ():
        workers += [WorkerHandle(len(workers) + index, "", host) for index in range(count)]
    return workers


def rendezvous(
    device_set: DeviceSet, workers: list[WorkerHandle], deadlines: Deadlines, poll: Callable[[], None]
) -> None:
    """Give every worker a channel. `poll` may raise to give up; the caller then ends the workers."""
    token, start = secrets.token_hex(16), time.monotonic()
    strangers: set[str] = set()
    with ExitStack() as stack:
        local, address = listen_locally()
        listeners = [stack.enter_context(local)]
        if device_set.cluster:
            listeners.append(stack.enter_context(_listen_for_hosts(device_set.cluster)))
        for rank, device in enumerate(device_set.local):
            workers[rank].process = spawn(device_set, address, token, rank, device.gpu)
        while absent := [worker for worker in workers if worker.channel is None]:
            poll()
            _check_absent(absent, device_set, deadlines, time.monotonic() - start, strangers)
            for listener in select.select(listeners, [], [], 0.05)[0]:
                channel, hello = _greet(listener)
                try:
                    worker = _local(hello, token, workers) if listener is local else _remote_worker(hello, workers)
                except WorkerError as error:
                    _turn_away(channel, str(error))
                    raise
                if worker is None:
                    strangers.add(str(hello.get("host", ""))[:40])
                    _turn_away(channel, "the cluster that is starting has no host of this name. Check --name.")
                    continue
                if worker.process is None:
                    channel.send(Admission())
                if worker.channel:  # a host whose workers restarted while we waited for another
                    worker.channel.close()
                worker.channel = channel
            for worker in workers:
                if worker.channel and worker.process is None:
                    worker.channel.send(Ping())


def _listen_for_hosts(cluster: Cluster) -> socket.socket:
    try:
        return socket.create_server((cluster.address, cluster.port), backlog=128)
    except OSError as error:
        raise WorkerError(
            f"cluster {cluster.name}",
            f"cannot listen on {cluster.address}:{cluster.port} ({os.strerror(error.errno or 0)})",
            'In the settings file, "address" must be this host\'s own and "port" must be free.',
        ) from None


def _check_absent(
    absent: list[WorkerHandle], device_set: DeviceSet, deadlines: Deadlines, elapsed: float, strangers: set[str]
) -> None:
    for worker in absent:
        if worker.process and worker.process.poll() is not None:
            cause, advice = worker.how_it_ended()
            raise WorkerError(str(worker), f"{cause} while starting", advice)
        if worker.process and elapsed > deadlines.start:
            cause = f"the worker did not start within {deadlines.start:g} s"
            raise WorkerError(str(worker), cause, "On a slow disk, raise SPLITREEL_START_SECONDS.")
        if device_set.cluster and not worker.process and elapsed > deadlines.hosts:
            missing = sum(other.host == worker.host for other in absent)
            others = f" (though {', '.join(sorted(strangers - {''}))} tried to)" if strangers - {""} else ""
            raise WorkerError(
                f"cluster {device_set.cluster.name}",
                f"{missing} worker(s) of the host {worker.host} did not join within {deadlines.hosts:g} s{others}",
                f"Check that its torchrun command is running with --name {worker.host}, "
                f"and that it can reach {device_set.cluster.address}:{device_set.cluster.port}.",
            )


def _greet(listener: socket.socket) -> tuple[Channel, Hello]:
    channel = Channel(listener.accept()[0])
    channel.socket.settimeout(_HELLO_SECONDS)
    try:
        hello = channel.receive(_HELLO_BYTES)
    except Exception:  # whatever a stranger sends is no reason to fail the pool
        hello = None
    channel.socket.settimeout(None)
    return channel, cast(Hello, hello if isinstance(hello, dict) else {})


def _turn_away(channel: Channel, why: str) -> None:
    channel.send(Admission(why))
    channel.close(flush_seconds=1)


def _local(hello: Hello, token: str, workers: list[WorkerHandle]) -> WorkerHandle | None:
    return workers[hello["rank"]] if hmac.compare_digest(str(hello.get("token")).encode(), token.encode()) else None


def _remote_worker(hello: Hello, workers: list[WorkerHandle]) -> WorkerHandle | None:
    seats = [worker for worker in workers if worker.process is None and worker.host == hello.get("host")]
    if not seats:
        return None
    where = f"host {seats[0].host}"
    if hello["workers"] != len(seats):
        cause = f"it runs {hello['workers']} worker(s), but the settings file says {len(seats)}"
        raise WorkerError(where, cause, "Make --nproc-per-node and the file agree.")
    for name, ours in versions().items():
        if (theirs := hello["versions"].get(name)) != ours:
            raise WorkerError(where, f"it has {name} {theirs}, but this host has {ours}", "Install the same on both.")
    seats[hello["index"]].device = hello["device"]
    return seats[hello["index"]]
