"""Rigs that make CPU workers take the paths of GPUs, and fail where a GPU would. They need only torch."""

import math
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from splitreel.parallel import memory
from splitreel.parallel.hooks import replaced
from splitreel.workers.caller import executors
from splitreel.workers.caller.model_handle import Remote
from splitreel.workers.worker.context import Resident

POISON = 0xFF  # as a float of any width, NaN
_installed = ExitStack()


class StrictLink:
    """Holds a link to NCCL's rules, and takes every liberty that NCCL may take.

    Transfers run in the order in which they were started, so an order that would deadlock NCCL hangs here. Both ends
    must agree on each size. Receive buffers hold poison until their wait, and sends are read only at a wait.
    """

    def __init__(self, link):
        self.name, self._link, self._queue = f"strict {link.name}", link, deque()

    def start(self, sends, recvs):
        for _, target in recvs:
            target.fill_(POISON)
        landings = [(peer, torch.empty_like(target)) for peer, target in recvs]
        batch = {"sends": sends, "landings": landings, "arrived": False}
        self._queue.append(batch)

        def wait():
            while not batch["arrived"]:
                self._move(self._queue.popleft())
            for (_, target), (_, landing) in zip(recvs, landings, strict=True):
                target.copy_(landing)

        return wait

    def mark(self):
        return None

    def _move(self, batch):
        def size_of(tensor):
            return torch.tensor([tensor.numel()]).view(torch.uint8)

        sizes = [(peer, torch.empty(8, dtype=torch.uint8)) for peer, _ in batch["landings"]]
        self._link.start([(peer, size_of(tensor)) for peer, tensor in batch["sends"]], sizes)()
        for (peer, landing), (_, size) in zip(batch["landings"], sizes, strict=True):
            assert torch.equal(size, size_of(landing)), f"rank {peer} sent another size than {landing.numel()} bytes"
        self._link.start(batch["sends"], batch["landings"])()
        batch["arrived"] = True


def forced_copies():
    """Inside, CPU tensors are staged, uploaded and streamed as a GPU's are."""
    return replaced(memory, "reads_host_memory", lambda device: False)


class Rig(Resident):
    """Changes its worker until it is called again."""

    def install(self, job, strict=False, copies=False, capacity=None, upload_rate=math.inf):
        """`capacity` is the device's bytes, by rank; of those, only the models' weights count as taken."""
        _installed.close()
        worker = _worker_of(job)
        for name in ("link", "weights_link") if strict and job.group.link else ():
            _installed.enter_context(replaced(job.group, name, StrictLink(getattr(job.group, name))))
        if copies:
            _installed.enter_context(forced_copies())
            machine = replace(job.machine, upload_rates=(upload_rate,) * job.group.size)
            _installed.enter_context(replaced(worker, "_machine", machine))
        if capacity is not None:
            residents = worker._shelf._residents
            _installed.enter_context(replaced(worker, "_sharers", 1))

            def free_bytes(device):
                return capacity[job.group.rank] - sum(resident.held_bytes for resident in residents.values())

            _installed.enter_context(replaced(memory, "free_bytes", free_bytes))


def _worker_of(job):
    return next(cell.cell_contents for cell in job.make_room.__closure__ if hasattr(cell.cell_contents, "_shelf"))


def install(placement, fresh=True, **options):
    """Put a rig on the placement's workers, or with no options take it off. `fresh` first releases their models."""
    remote = Remote(placement, "plugins.support.rigs:Rig", None)
    if fresh:
        with executors.turn_of(remote.crew):
            remote.crew.drop()
    remote.call("install", options)


@contextmanager
def rigged(placement, **options):
    install(placement, **options)
    try:
        yield placement
    finally:
        install(placement)
