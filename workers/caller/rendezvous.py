"""Gathering a pool's workers: starting those on this host, and admitting those that other hosts offer."""

from __future__ import annotations

import hmac
import json
import os
import secrets
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ...parallel.channel import Address, Channel, listen_locally
from ..protocol import Deadlines, versions
from .clusters import Cluster
from .config import Team
from .devices import worker_environment
from .errors import WorkerError
from .worker_handle import Member

_HELLO_BYTES = 1 << 16
_HELLO_SECONDS = 5


def roster(team: Team) -> list[Member]:
    members = [Member(rank, str(device)) for rank, device in enumerate(team.local)]
    for host, workers in team.cluster.hosts if team.cluster else ():
        members += [Member(len(members) + index, "", host) for index in range(workers)]
    return members


def muster(team: Team, members: list[Member], deadlines: Deadlines, poll: Callable[[], None]) -> None:
    """Give every member a channel. `poll` may raise to give up; the caller then ends the members."""
    token, start = secrets.token_hex(16), time.monotonic()
    strangers: set[str] = set()
    with ExitStack() as stack:
        local, address = listen_locally()
        listeners = [stack.enter_context(local)]
        if team.cluster:
            listeners.append(stack.enter_context(_listen_for_hosts(team.cluster)))
        for rank, device in enumerate(team.local):
            members[rank].process = _spawn(team, address, token, rank, device.gpu)
        while absent := [member for member in members if member.channel is None]:
            poll()
            _check_absent(absent, team, deadlines, time.monotonic() - start, strangers)
            for listener in select.select(listeners, [], [], 0.05)[0]:
                channel, hello = _greet(listener)
                try:
                    member = _local(hello, token, members) if listener is local else _visitor(hello, members)
                except WorkerError as error:
                    _turn_away(channel, str(error))
                    raise
                if member is None:
                    strangers.add(str(hello.get("host", ""))[:40])
                    _turn_away(channel, "the cluster that is starting has no host of this name. Check --name.")
                    continue
                if member.process is None:
                    channel.send({"op": "welcome"})
                if member.channel:  # a host whose workers restarted while we waited for another
                    member.channel.close()
                member.channel = channel
            for member in members:
                if member.channel and member.process is None:
                    member.channel.send({"op": "ping"})


def _spawn(team: Team, address: Address, token: str, rank: int, gpu: int | None) -> subprocess.Popen[bytes]:
    command = [sys.executable, *["-s"] * sys.flags.no_user_site, str(Path(__file__).parents[1] / "worker" / "boot.py")]
    environment = worker_environment(team.local, os.environ)
    if team.cluster is None:
        environment.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    # In a process group of its own, a stopped worker is hung up by the system when its parent dies.
    own_group: dict[str, Any] = {"process_group": 0} if sys.platform != "win32" and sys.version_info >= (3, 11) else {}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, env=environment, **own_group)
    settings = {"parent": os.getpid(), "address": address, "token": token, "rank": rank, "gpu": gpu}
    assert process.stdin is not None
    with suppress(OSError), process.stdin:  # a worker that has already died is reported by its exit code
        process.stdin.write(json.dumps(settings).encode() + b"\n")
    return process


def _listen_for_hosts(cluster: Cluster) -> socket.socket:
    try:
        return socket.create_server((cluster.address, cluster.port), backlog=128)
    except OSError as error:
        raise WorkerError(
            f"cluster {cluster.name}",
            f"cannot listen on {cluster.address}:{cluster.port} ({os.strerror(error.errno or 0)})",
            'In the settings file, "address" must be this host\'s own and "port" must be free.',
        ) from None


def _check_absent(absent: list[Member], team: Team, deadlines: Deadlines, elapsed: float, strangers: set[str]) -> None:
    for member in absent:
        if member.process and member.process.poll() is not None:
            cause, advice = member.how_it_ended()
            raise WorkerError(str(member), f"{cause} while starting", advice)
        if member.process and elapsed > deadlines.start:
            cause = f"the worker did not start within {deadlines.start:g} s"
            raise WorkerError(str(member), cause, "On a slow disk, raise SPLITREEL_START_SECONDS.")
        if team.cluster and not member.process and elapsed > deadlines.hosts:
            missing = sum(other.host == member.host for other in absent)
            others = f" (though {', '.join(sorted(strangers - {''}))} tried to)" if strangers - {""} else ""
            raise WorkerError(
                f"cluster {team.cluster.name}",
                f"{missing} worker(s) of the host {member.host} did not join within {deadlines.hosts:g} s{others}",
                f"Check that its torchrun command is running with --name {member.host}, "
                f"and that it can reach {team.cluster.address}:{team.cluster.port}.",
            )


def _greet(listener: socket.socket) -> tuple[Channel, dict[str, Any]]:
    channel = Channel(listener.accept()[0])
    channel.socket.settimeout(_HELLO_SECONDS)
    try:
        hello = channel.receive(_HELLO_BYTES)
    except Exception:  # whatever a stranger sends is no reason to fail the pool
        hello = None
    channel.socket.settimeout(None)
    return channel, hello if isinstance(hello, dict) else {}


def _turn_away(channel: Channel, why: str) -> None:
    channel.send({"op": "refused", "why": why})
    channel.close(flush_seconds=1)


def _local(hello: dict[str, Any], token: str, members: list[Member]) -> Member | None:
    return members[hello["rank"]] if hmac.compare_digest(str(hello.get("token")).encode(), token.encode()) else None


def _visitor(hello: dict[str, Any], members: list[Member]) -> Member | None:
    seats = [member for member in members if member.process is None and member.host == hello.get("host")]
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
