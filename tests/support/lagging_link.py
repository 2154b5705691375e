"""A counting allocator for the meta device, and the machines to hold it against."""

import weakref
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from splitreel.parallel.planner import Topology

GIB = 1 << 30
# A CUDA context and a desktop take this much of a card before any tensor does.
SYSTEM_BYTES = {"linux": GIB // 2, "windows": GIB}


@dataclass(frozen=True)
class Profile:
    cards: tuple  # GiB
    teraflops: tuple
    link: float  # GB/s between the cards
    system: str
    uploads: tuple = (12, 3)  # GB/s from the host; a second slot is often x4

    def capacity(self, rank):
        return self.cards[rank] * GIB - SYSTEM_BYTES[self.system]

    @property
    def topology(self):
        uploads = tuple(max(rate, 1.2 * self.link) * 1e9 for rate in self.uploads)
        hosts = ("main",) * len(self.cards)
        if len(self.uploads) != 2:  # NVLink, which does not pass through the host
            uploads = tuple(rate * 1e9 for rate in self.uploads)
        return Topology(min(self.teraflops) * 1e12, self.link * 1e9, 1e-4, hosts, upload_rates=uploads)


PROFILES = {
    "2 x 3060": Profile((12, 12), (25, 25), 2, "windows"),
    "4090 + 3060": Profile((24, 12), (165, 25), 2, "windows"),
    "4090 + 3090, Windows": Profile((24, 24), (165, 71), 5, "windows"),
    "4090 + 3090, Linux": Profile((24, 24), (165, 71), 5, "linux"),
    "2 x 3090": Profile((24, 24), (71, 71), 5, "linux"),
    "2 x 4090, Windows": Profile((24, 24), (165, 165), 2, "windows"),
    "2 x 4090, Linux": Profile((24, 24), (165, 165), 10, "linux"),
    "5090 + 3090": Profile((32, 24), (210, 71), 5, "windows"),
    "2 x 5090": Profile((32, 32), (210, 210), 20, "linux"),
    "8 x H100": Profile((80,) * 8, (989,) * 8, 250, "linux", (25,) * 8),
}


class CountingAllocator(TorchDispatchMode):
    """Counts the live bytes of the tensors that are made on one type of device, and fails beyond `capacity`.

    Use it in inference mode, where attention and linear layers are single operations, as they are on a GPU.
    """

    def __init__(self, capacity=float("inf"), device_type="meta"):
        super().__init__()
        self.capacity, self.alive, self.peak = capacity, 0, 0
        self._device_type, self._seen, self._results = device_type, weakref.WeakSet(), {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if types:  # a quantised tensor, whose own operations then come here
            return NotImplemented
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        self._seen.update(tensor.untyped_storage() for tensor in inputs)
        result = self._run(func, args, kwargs or {}, inputs)
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.device.type == self._device_type:
                self._count(tensor.untyped_storage())
        return result

    def _run(self, func, args, kwargs, inputs):
        """Meta operations are slow Python, and every block repeats the same ones. So their shapes are remembered."""
        if self._device_type != "meta" or func._schema.is_mutable:
            return func(*args, **kwargs)
        key = (func, *map(_describe, tree_leaves(args)), *kwargs, *map(_describe, tree_leaves(kwargs)))
        if key in self._results:
            shape, stride, dtype = self._results[key]
            return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        result = func(*args, **kwargs)
        if type(result) is torch.Tensor and result.is_meta and result.untyped_storage() not in self._seen:
            self._results[key] = (result.shape, result.stride(), result.dtype)
        return result

    def _count(self, storage):
        if storage not in self._seen:
            self._seen.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
            if self.alive > self.capacity:
                raise torch.OutOfMemoryError(f"{self.alive} bytes are alive on a device of {self.capacity}")

    def _add(self, num_bytes):
        self.alive += num_bytes
        self.peak = max(self.peak, self.alive)


def _describe(leaf):
    return (leaf.shape, leaf.stride(), leaf.dtype, leaf.device) if isinstance(leaf, torch.Tensor) else repr(leaf)


class LaggingLink:
    """NCCL behind a GPU that moves on only when the host waits for it. Until then, a transfer's memory stays taken."""

    name = "nccl"

    def __init__(self):
        self._held, self._marks, self.passed = [], 0, 0

    def start(self, sends, recvs):
        tensors = [tensor for _, tensor in (*sends, *recvs)]

        def wait():
            self._held.append((self._marks, list(tensors)))
            tensors.clear()

        return wait

    def mark(self):
        self._marks += 1
        return _Mark(self, self._marks)

    def run_to(self, mark):
        self.passed = max(self.passed, mark)
        self._held = [entry for entry in self._held if entry[0] >= self.passed]

    def finish(self):
        self.run_to(self._marks)


@dataclass
class _Mark:
    link: LaggingLink
    number: int

    def query(self):
        return self.link.passed >= self.number

    def synchronize(self):
        self.link.run_to(self.number)

    def elapsed_time(self, end):
        return 0.0
