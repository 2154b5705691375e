"""A link between the workers of one host that needs neither NCCL nor a socket.

Each ordered pair of ranks has a few slots in one region of shared, pinned memory. At each end a thread copies between
the slots and the device, on a stream of its own. So messages travel while the device computes, and nothing blocks the
thread that queues its work. On a CPU that thread would only take the core from the work, so a message that need not
wait is copied at once.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from .links import SHARED, Transfers

_SLOTS = 4
_BYTES_PER_RANK = 1 << 24  # of one link, for all that a rank sends
_PAGE = 4096
# A lane's first page holds these counters, in cache lines of their own, and then each slot's message length.
_WRITTEN, _READ, _LENGTHS = 0, 16, 32
# A pause between polls is this share of the wait so far, within these bounds. Each poll takes the interpreter's lock.
_PAUSE_SHARE, _PAUSE_SECONDS = 1 / 32, (2e-5, 1e-3)


@contextlib.contextmanager
def new_region(size: int) -> Iterator[str]:
    """In the caller: the name under which `size` workers find their region. It vanishes with the last of them."""
    if sys.platform == "win32":
        yield f"splitreel-{secrets.token_hex(16)}"  # the first worker to open it creates it
        return
    descriptor = os.memfd_create("splitreel-link")
    try:
        os.ftruncate(descriptor, 2 * size * (size - 1) * _lane_bytes(size))
        yield f"/proc/{os.getpid()}/fd/{descriptor}"
    finally:
        os.close(descriptor)


def open_shared_links(region: str, rank: int, size: int, device: torch.device) -> tuple[SharedLink, SharedLink]:
    """One link for activations, and a second for weights."""
    length = size * (size - 1) * _lane_bytes(size)
    if sys.platform == "win32":
        mapping = mmap.mmap(-1, 2 * length, tagname=region)
    else:
        with open(region, "r+b") as file:
            mapping = mmap.mmap(file.fileno(), 2 * length)
    memory = memoryview(mapping)
    return SharedLink(memory[:length], rank, size, device), SharedLink(memory[length:], rank, size, device)


class SharedLink:
    name = SHARED

    def __init__(self, memory: memoryview, rank: int, size: int, device: torch.device) -> None:
        def lane(source: int, target: int) -> _Lane:
            start = (source * (size - 1) + target - (target > source)) * _lane_bytes(size)
            return _Lane(memory[start : start + _lane_bytes(size)], device)

        self._device, peers = device, [peer for peer in range(size) if peer != rank]
        self._outgoing = {peer: lane(rank, peer) for peer in peers}
        self._incoming = {peer: lane(peer, rank) for peer in peers}

    def start(self, sends: Transfers, recvs: Transfers) -> Callable[[], None]:
        # Queued kernels may still be writing what is sent, or reading the memory that is to receive.
        ready = torch.cuda.current_stream(self._device).record_event() if self._device.type == "cuda" else None
        moving = [self._outgoing[peer].start_sending(tensor, ready) for peer, tensor in sends]
        moving += [self._incoming[peer].start_receiving(tensor, ready) for peer, tensor in recvs]

        def wait() -> None:
            for each in filter(None, reversed(moving)):
                each.result()

        return wait

    def mark(self) -> None:
        return None


class _Lane:
    """One end of the way from one rank to another. Each counter has one writer, so no lock is needed."""

    def __init__(self, memory: memoryview, device: torch.device) -> None:
        self._counters = memory[:_PAGE].cast("q")
        self._slots = torch.frombuffer(memory[_PAGE:], dtype=torch.uint8).view(_SLOTS, -1)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "splitreel-link", self._enter_stream)
        self._latest: Future[None] | None = None
        if self._stream:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self._slots.data_ptr(), self._slots.nbytes, 0))

    def start_sending(self, message: torch.Tensor, ready: torch.cuda.Event | None) -> Future[None] | None:
        return self._start(self._send, message, ready, lambda: _SLOTS - self._filled())

    def start_receiving(self, message: torch.Tensor, ready: torch.cuda.Event | None) -> Future[None] | None:
        return self._start(self._receive, message, ready, self._filled)

    def _start(
        self, move: Callable[..., None], message: torch.Tensor, ready: torch.cuda.Event | None, slots: Callable[[], int]
    ) -> Future[None] | None:
        """None if the message has moved already. `slots` counts those that `move` could use now."""
        is_idle = self._latest is None or self._latest.done()
        if not self._stream and is_idle and len(message) <= slots() * self._slots.shape[1]:
            move(message, ready)
            return None
        self._latest = self._thread.submit(move, message, ready)
        return self._latest

    def _filled(self) -> int:
        return self._counters[_WRITTEN] - self._counters[_READ]

    @torch.inference_mode()
    def _send(self, message: torch.Tensor, ready: torch.cuda.Event | None) -> None:
        counters = self._counters
        for piece in message.split(self._slots.shape[1]):
            _poll(lambda: self._filled() < _SLOTS)
            slot = counters[_WRITTEN] % _SLOTS
            self._copy(self._slots[slot, : len(piece)], piece, ready)
            counters[_LENGTHS + slot] = len(message)
            counters[_WRITTEN] += 1

    @torch.inference_mode()
    def _receive(self, message: torch.Tensor, ready: torch.cuda.Event | None) -> None:
        counters = self._counters
        for piece in message.split(self._slots.shape[1]):
            _poll(lambda: self._filled() > 0)
            slot = counters[_READ] % _SLOTS
            if counters[_LENGTHS + slot] != len(message):
                raise RuntimeError(f"a peer sent {counters[_LENGTHS + slot]} bytes where {len(message)} were due")
            self._copy(piece, self._slots[slot, : len(piece)], ready)
            counters[_READ] += 1

    def _enter_stream(self) -> None:
        if self._stream:
            torch.cuda.set_device(self._stream.device)  # a new thread starts on GPU 0, and would open a context there
            torch.cuda.set_stream(self._stream)

    def _copy(self, target: torch.Tensor, source: torch.Tensor, ready: torch.cuda.Event | None) -> None:
        if self._stream and ready:
            self._stream.wait_event(ready)
        target.copy_(source, non_blocking=True)
        if self._stream:
            self._stream.synchronize()


def _lane_bytes(size: int) -> int:
    return _PAGE * (1 + _SLOTS * (_BYTES_PER_RANK // (size - 1) // _SLOTS // _PAGE))


def _poll(is_due: Callable[[], bool]) -> None:
    """The caller's watchdog is the deadline: it ends a pool whose ranks wait in vain."""
    start, (shortest, longest) = time.perf_counter(), _PAUSE_SECONDS
    while not is_due():
        time.sleep(min(max(_PAUSE_SHARE * (time.perf_counter() - start), shortest), longest))
