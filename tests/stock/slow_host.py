"""A rig that tells a CPU worker that its host sets the pace, and counts the blocks that it then replays."""

from contextlib import ExitStack
from dataclasses import replace

from splitreel.parallel import graphs
from splitreel.parallel.hooks import replaced
from splitreel.workers.worker.context import ModelRunner

from ..support.rigs import _worker_of

_installed = ExitStack()
_replays = []


class SlowHost(ModelRunner):
    def install(self, ctx, is_on, fault):
        """A `fault` strikes the last rank alone."""
        _installed.close()
        if not is_on:
            return
        worker, replay = _worker_of(ctx), graphs.Recording.replay
        slow = replace(worker._topology, queues=True, launch_seconds=0.01)
        changes = [
            (worker, "_topology", slow),
            (graphs.Recording, "replay", lambda *a: _replays.append(1) or replay(*a)),
        ]
        if fault and ctx.group.rank == ctx.group.size - 1:
            changes.append(_fault(fault))
        for change in changes:
            _installed.enter_context(replaced(*change))

    def count(self, ctx):
        """The blocks that were replayed since the last time."""
        count = len(_replays)
        _replays.clear()
        return count

    def faults(self, ctx):
        return [each._graphs.fault for each in _worker_of(ctx)._models._runners.values() if each.held_bytes]

    def free(self, ctx):
        """One byte. Returns what that took of each model."""
        runners = [each for each in _worker_of(ctx)._models._runners.values() if each.held_bytes]
        before = [(each.held_bytes, each.weights.held_bytes) for each in runners]
        for each in runners:
            each.offload(1)
        return [
            (a - each.held_bytes, b - each.weights.held_bytes) for (a, b), each in zip(before, runners, strict=True)
        ]


def _fault(name):
    from splitreel.comfyui.worker import adapter, captured  # once the worker has found ComfyUI

    return {
        "stale input": (captured, "_STEP_STATE", ()),  # the guide's mask is then the one that was recorded
        "host sync": (graphs.OperationRecorder, "borrow", lambda self, tensor: tensor.sum().item()),
        "no room": (adapter.ComfyAdapter, "_spare_bytes", lambda *_: 1000),
    }[name]
