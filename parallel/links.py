"""How bytes travel between ranks. Every collective is a batch of sends and receives on one of these."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from . import memory
from .variables import variables

Transfers = Sequence[tuple[int, torch.Tensor]]

# The caller's watchdog ends a stuck pool long before this; a shorter one would fail a merely slow rank.
BACKSTOP = timedelta(hours=24)
# NCCL hangs on some consumer boards unless it keeps off peer-to-peer transfers.
NCCL_WITHOUT_P2P = "nccl without P2P"
SHARED = "shared memory"
STAGED = "gloo, staged through host memory"


class StreamMark(Protocol):
    """A point in a GPU's stream of work: a CUDA event."""

    def query(self) -> bool: ...
    def elapsed_time(self, end_event: Any) -> float: ...


class Link(Protocol):
    name: str

    def start(self, sends: Transfers, recvs: Transfers) -> Callable[[], None]:
        """Start moving flat uint8 tensors to and from peers, and return the function that waits for them.

        Messages between two ranks arrive in the order in which they were started.
        """

    def mark(self) -> StreamMark | None:
        """The present point of the GPU's stream if waiting holds up that stream, or None if it holds up the host."""


class GlooLink:
    """gloo, bound to one address. GPU tensors are staged through host memory, as gloo cannot send them."""

    def __init__(self, store: dist.Store, rank: int, size: int, address: str, device: torch.device) -> None:
        self.name = "gloo" if device.type == "cpu" else STAGED
        # The public constructor listens on whatever the host name resolves to.
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
        options._timeout = BACKSTOP
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, options)

    def start(self, sends: Transfers, recvs: Transfers) -> Callable[[], None]:
        landings = [(peer, target, _host_buffer(target)) for peer, target in recvs]
        # Receives go first: gloo sends nothing until the receiver has said that it is ready.
        works = [self._gloo.recv([landing], peer, 0) for peer, _, landing in landings]
        staged: dict[tuple[int, int], torch.Tensor] = {}  # a tensor that goes to several peers is staged once
        for peer, tensor in sends:
            span = (tensor.data_ptr(), tensor.numel())
            if span not in staged:
                buffer = _host_buffer(tensor)
                staged[span] = tensor if buffer is tensor else buffer.copy_(tensor)
            works.append(self._gloo.send([staged[span]], peer, 0))

        def wait() -> None:
            for work in works:
                work.wait()
            for _, target, landing in landings:
                if landing is not target:
                    target.copy_(landing, non_blocking=True)

        return wait

    def mark(self) -> None:
        return None


class DeviceLink:
    """A process group of NCCL or RCCL, by default the whole world's. Waiting orders streams, not the host."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.name = str(dist.get_backend(group))

    def start(self, sends: Transfers, recvs: Transfers) -> Callable[[], None]:
        operations = [dist.P2POp(dist.irecv, _untracked(tensor), peer, self._group) for peer, tensor in recvs]
        operations += [dist.P2POp(dist.isend, _untracked(tensor), peer, self._group) for peer, tensor in sends]
        works = dist.batch_isend_irecv(operations)

        def wait() -> None:
            for work in works:
                work.wait()

        return wait

    def mark(self) -> StreamMark | None:
        if self.name != "nccl":
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def open_links(
    backend: str, store: dist.Store, rank: int, size: int, address: str, device: torch.device
) -> tuple[Link, Link]:
    """One link for activations, and a second for weights.

    A link moves its transfers in order, so on a single one the gather of the next block's weights would hold up the
    attention of the present block.
    """
    if backend == "gloo":
        first, second = (GlooLink(dist.PrefixStore(name, store), rank, size, address, device) for name in ("a", "w"))
        return first, second
    if backend == NCCL_WITHOUT_P2P:
        variables["NCCL_P2P_DISABLE"] = "1"
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size, timeout=BACKSTOP, device_id=device)
    for_weights = dist.new_group(timeout=BACKSTOP)
    # Later batches may involve only some ranks, which NCCL allows once all have met.
    for group in (None, for_weights):
        dist.all_reduce(torch.zeros(1, device=device), group=group)
    return DeviceLink(), DeviceLink(for_weights)


def usable_backends() -> list[str]:
    """What to try, in order. Windows builds of torch lack NCCL, and macOS lacks the shared link's kind of memory."""
    wanted = variables.get("SPLITREEL_BACKEND", "").lower()
    if wanted == "gloo":
        return ["gloo"]
    nccl = ["nccl"] if "NCCL_P2P_DISABLE" in variables else ["nccl", NCCL_WITHOUT_P2P]
    has_nccl = wanted != "shared" and dist.is_available() and dist.is_nccl_available()
    return [*(nccl if has_nccl else []), *([] if sys.platform == "darwin" else [SHARED]), "gloo"]


@functools.cache
def why_unlinkable() -> str | None:
    """Why this build of torch cannot link two workers through gloo, or None if it can."""
    if not dist.is_available() or not dist.is_gloo_available():
        return f"torch {torch.__version__} was built without torch.distributed"
    try:
        dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")
    except RuntimeError as error:
        return f"torch {torch.__version__} lacks gloo's transport ({error}); on Windows, torch 2.11 or newer has it"
    return None


def _untracked(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, under a storage that torch's caching allocator does not know for its own.

    NCCL marks a message's memory as in use until the GPU has got past the transfer. A host that runs ahead would so
    pin every message of a step, or else have to wait for the GPU. There is no need: a message lives until its wait,
    and whatever reuses its memory is queued behind that wait.
    """
    return torch.from_dlpack(torch.to_dlpack(tensor)) if type(tensor) is torch.Tensor else tensor


def _host_buffer(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` itself if gloo can reach it, and otherwise host memory of its size."""
    if memory.reads_host_memory(tensor.device):
        return tensor
    # ComfyUI warns that pinned transfers can fail on Windows when a process sees several GPUs.
    pinned = tensor.is_cuda and sys.platform != "win32"
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)
