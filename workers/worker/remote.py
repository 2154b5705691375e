"""A worker on a further host: it offers itself to the main host, serves one pool, and then starts afresh."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from ...parallel.channel import Channel, connect
from ..protocol import Admission, Deadlines, Hello, versions
from .loop import Worker

_CONNECT_SECONDS = 2
_RETRY_SECONDS = 0.5

logger = logging.getLogger("splitreel")


@dataclass(frozen=True)
class Seat:
    """One worker's place on its host."""

    host: str
    index: int
    workers: int
    device: torch.device


def serve_remotely(
    address: tuple[str, int], seat: Seat, roots: list[str], host_settings: Mapping[str, Any]
) -> NoReturn:
    """Serve one pool of the main host at `address`. However it ends, this process then runs its command line again.

    Nothing less frees a GPU whose collective is stuck. The process keeps its id, so torchrun sees no failure.
    """
    channel = _be_admitted(address, seat)
    leaving = threading.Lock()

    def leave() -> None:
        with leaving:
            logger.info("Worker %d: the pool has ended. Starting afresh.", seat.index)
            if sys.platform == "win32":  # exec would change the id there, so torchrun's --max-restarts does this
                os._exit(1)
            for fd in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2}:  # gloo's and NCCL's sockets must close too
                with contextlib.suppress(OSError):
                    os.set_inheritable(fd, False)
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])

    Worker(channel, seat.device, leave, roots, host_settings).serve()


def _be_admitted(address: tuple[str, int], seat: Seat) -> Channel:
    """Knock until the main host admits this worker. It listens only while it forms a pool, so refusals are usual."""
    hello = Hello(host=seat.host, index=seat.index, workers=seat.workers, device=str(seat.device), versions=versions())
    said = ""
    while True:
        channel = None
        try:
            channel = connect(address, _CONNECT_SECONDS)
            channel.send(hello)
            channel.socket.settimeout(Deadlines().silence)
            answer = channel.receive()
            if answer == Admission():
                channel.socket.settimeout(None)
                logger.info("Worker %d: joining the pool on %s.", seat.index, seat.device)
                return channel
            state = f"was turned away: {getattr(answer, 'refusal', 'the main host has another version of Splitreel')}"
        except (ConnectionRefusedError, ConnectionResetError):
            state = f"waiting for a job from {address[0]}:{address[1]}."
        except OSError as error:
            state = f"cannot reach {address[0]}:{address[1]} ({error.strerror or error}). Trying again."
        if channel:
            channel.close()
        if state != said:
            logger.info("Worker %d: %s", seat.index, said := state)
        time.sleep(_RETRY_SECONDS)
