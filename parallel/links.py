"""How bytes travel between ranks. Every collective is a batch of sends and receives on one of these."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

Transfers = Sequence[tuple[int, torch.Tensor]]

# The caller's watchdog ends a stuck pool long before this; a shorter one would fail a merely slow rank.
BACKSTOP = timedelta(hours=24)


class Link(Protocol):
    name: str

    def start(self, sends: Transfers, recvs: Transfers) -> Callable[[], None]:
        """Start moving flat uint8 tensors to and from peers, and return the function that waits for them.

        Messages between two ranks arrive in the order in which they were started.
        """


class GlooLink:
    """gloo, bound to one address. GPU tensors are staged through host memory, as gloo cannot send them."""

    def __init__(self, store: dist.Store, rank: int, size: int, address: str, device: torch.device) -> None:
        self.name = "gloo" if device.type == "cpu" else "gloo, staged through host memory"
        # The public constructor listens on whatever the host name resolves to.
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
        options._timeout = BACKSTOP
        self._gloo: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, options)

    def start(self, sends: Transfers, recvs: Transfers) -> Callable[[], None]:
        landings = [(peer, target, _host_buffer(target)) for peer, target in recvs]
        # Receives go first: gloo sends nothing until the receiver has said that it is ready.
        works = [self._gloo.recv([landing], peer, 0) for peer, _, landing in landings]
        staged: dict[int, torch.Tensor] = {}
        for peer, tensor in sends:
            if tensor.data_ptr() not in staged:
                staged[tensor.data_ptr()] = tensor if tensor.is_cpu else _host_buffer(tensor).copy_(tensor)
            works.append(self._gloo.send([staged[tensor.data_ptr()]], peer, 0))

        def wait() -> None:
            for work in works:
                work.wait()
            for _, target, landing in landings:
                if landing is not target:
                    target.copy_(landing, non_blocking=True)

        return wait


class DeviceLink:
    """The default process group, for NCCL and RCCL. Waiting orders streams and does not block the host."""

    def __init__(self) -> None:
        self.name = str(dist.get_backend())

    def start(self, sends: Transfers, recvs: Transfers) -> Callable[[], None]:
        operations = [dist.P2POp(dist.irecv, tensor, peer) for peer, tensor in recvs]
        operations += [dist.P2POp(dist.isend, tensor, peer) for peer, tensor in sends]
        works = dist.batch_isend_irecv(operations)

        def wait() -> None:
            for work in works:
                work.wait()

        return wait


def open_link(backend: str, store: dist.Store, rank: int, size: int, address: str, device: torch.device) -> Link:
    if backend == "nccl":
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size, timeout=BACKSTOP, device_id=device)
        # Later batches may involve only some ranks, which NCCL allows once all have met.
        dist.all_reduce(torch.zeros(1, device=device))
        return DeviceLink()
    return GlooLink(store, rank, size, address, device)


def _host_buffer(tensor: torch.Tensor) -> torch.Tensor:
    # ComfyUI warns that pinned transfers can fail on Windows when a process sees several GPUs.
    return (
        tensor if tensor.is_cpu else torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=sys.platform != "win32")
    )
