"""Running MAGI-2 with no data, as one rank of a pool that does not exist, to count memory, operations and traffic."""

import math
import weakref
from collections import Counter
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from splitreel.models.magi2.costs import expert_bytes
from splitreel.parallel.estimate import estimate
from splitreel.parallel.group import Group
from splitreel.parallel.topology import Topology


class Meter(TorchDispatchMode):
    """The most bytes alive at once among tensors made inside the block, and the calls and FLOPs of each operator.

    It also refuses an operator whose tensors are on different devices, as CUDA does and the meta device does not.
    """

    def __init__(self, device_type="cpu"):
        super().__init__()
        self.peak = self._alive = self.flops = 0
        self.calls = Counter()
        self._device_type, self._seen = device_type, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim}
        assert len(devices) <= 1 or name == "copy_", f"{name} mixes {devices}"
        result = func(*args, **kwargs)
        self.calls[name] += 1
        if name in ("mm", "bmm", "addmm", "_grouped_mm"):
            self.flops += 2 * result.numel() * args[2 if name == "addmm" else 1].shape[-2]
        elif "scaled_dot_product" in name:
            self.flops += 4 * math.prod(args[0].shape) * args[1].shape[2]
        self._seen.update(self._storages((args, kwargs)))
        for storage in self._storages(result):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _storages(self, tree):
        tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
        return [tensor.untyped_storage() for tensor in tensors if tensor.device.type == self._device_type]

    def _add(self, num_bytes):
        self._alive += num_bytes
        self.peak = max(self.peak, self._alive)


class _NoLink:
    name = "none"

    def start(self, sends, recvs):
        return lambda: None

    def mark(self):
        return None


def lone_rank(size, device, rank=0):
    """A group whose messages are counted and go nowhere."""
    return Group(_NoLink(), range(size), rank, torch.device(device))


def step_cost(work, layout, experts=None):
    """What the planner expects of one call: all ranks' operations, and one rank's bytes. `experts` is their config."""
    scores = 4 * (work.keys or work.tokens) * work.heads * work.head_dim
    return SimpleNamespace(
        flops=work.blocks * work.batch * work.tokens * (work.token_flops + scores),
        attention_bytes=estimate(layout, work, Topology(1.0, 1.0, 0.0, ("",) * layout.workers)).bytes_sent,
        expert_bytes=expert_bytes(experts, work, layout.workers) if experts else 0.0,
    )
