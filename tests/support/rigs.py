"""Rigs that make CPU workers take the paths of GPUs, and fail where a GPU would. They need only torch."""

import math
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from splitreel.parallel import memory
from splitreel.parallel.hooks import replaced
from splitreel.parallel.timings import Paces
from splitreel.workers.caller import executors
from splitreel.workers.caller.model_handle import ModelHandle
from splitreel.workers.worker.context import ModelRunner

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


class Rig(ModelRunner):
    """Changes its worker until it is called again."""

    def install(self, ctx, strict=False, copies=False, capacity=None, upload_rate=math.inf, slowdowns=None, taken=None):
        """`capacity` is the device's bytes, by rank; of those, only the models' weights count as taken, and what
        other programs have `taken`, by rank.

        `slowdowns` make the profile say that ranks are so many times slower.
        """
        _installed.close()
        worker = _worker_of(ctx)
        for name in ("link", "weights_link") if strict and ctx.group.link else ():
            _installed.enter_context(replaced(ctx.group, name, StrictLink(getattr(ctx.group, name))))
        if copies:
            _installed.enter_context(forced_copies())
            topology = replace(worker._topology, upload_rates=(upload_rate,) * ctx.group.size)
            _installed.enter_context(replaced(worker, "_topology", topology))
        if slowdowns:
            _installed.enter_context(replaced(worker, "_topology", worker._topology.slowed(slowdowns)))
        if capacity is not None:
            models = worker._models._runners
            _installed.enter_context(replaced(worker, "_sharers", 1))
            _installed.enter_context(
                replaced(worker, "_topology", replace(worker._topology, capacities=tuple(capacity)))
            )
            mine = capacity[ctx.group.rank] - (taken[ctx.group.rank] if taken else 0)

            def free_bytes(device):
                return mine + memory.reserve_bytes(device) - sum(runner.held_bytes for runner in models.values())

            _installed.enter_context(replaced(memory, "free_bytes", free_bytes))


def _worker_of(ctx):
    return next(cell.cell_contents for cell in ctx.make_room.__closure__ if hasattr(cell.cell_contents, "_models"))


def install(parallel_config, fresh=True, **options):
    """Put a rig on the configuration's workers, or with no options take it off. `fresh` first releases their models."""
    handle = ModelHandle(parallel_config, "tests.support.rigs:Rig", None)
    if fresh:
        with executors.turn_of(handle.executor):
            handle.executor.drop()
    handle.call("install", options)
    handle.executor.pool.paces = Paces(handle.size)


@contextmanager
def rigged(parallel_config, **options):
    install(parallel_config, **options)
    try:
        yield parallel_config
    finally:
        install(parallel_config)
