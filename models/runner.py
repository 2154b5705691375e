"""One call of a transformer on one rank, for every model: plan the layout, place the weights, run a shard."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..parallel import memory
from ..parallel.estimate import Workload, estimate
from ..parallel.layout import Layout, Mesh
from ..parallel.memory import gigabytes
from ..parallel.planner import Choice, choose_layout
from ..parallel.topology import Topology
from ..parallel.weights.budget import Budget
from ..parallel.weights.inventory import ModelWeights
from ..parallel.weights.manager import WeightManager
from ..workers.worker.context import ModelRunner, WorkerContext, import_class
from .adapter import ModelAdapter
from .planning import CallCosts, CallPlan, plan_call

logger = logging.getLogger("splitreel")

_UNKNOWN = object()

_Call = tuple[Workload, int, str, str, Topology]  # its size, its activations, the user's wishes and the kept speeds


@dataclass
class _Plan:
    """What the ranks have agreed on for one kind of call."""

    agreed: CallPlan
    expected_seconds: float | None  # of this rank's computing, for `Timing`; None if it has no part
    is_warm: bool = False  # it has run before, so kernels have been chosen and compiled


class TransformerRunner(ModelRunner):
    """`source` has the `adapter`, named as "models.some.module:Class", and that adapter's own `source`."""

    leaves_last = True

    def __init__(self, ctx: WorkerContext, source: dict[str, Any]) -> None:
        self.adapter: ModelAdapter[Any, Any] = import_class(source["adapter"], ModelAdapter)(ctx, source["source"])
        self.weights = WeightManager(ctx.group, self.adapter.weights)
        self._mode, self._size = ctx.weights, ctx.group.size
        self._lora_version: object = None
        # These hold for as long as calls come one after another, with no other job between.
        self._plans: dict[_Call, _Plan] = {}
        self._last_job = -1
        self._warned_of_disk = False

    @classmethod
    def import_libraries(cls, ctx: WorkerContext, source: dict[str, Any]) -> None:
        import_class(source["adapter"], ModelAdapter)

    @property
    def held_bytes(self) -> int:
        return self.weights.held_bytes

    @property
    def missing_bytes(self) -> int:
        sizes = self.weights.budget(0)
        sharded = sizes.whole - sizes.shardable + sizes.shardable // self._size + sizes.least
        wanted = {"stream": sizes.least, "shard": min(sharded, sizes.whole)}.get(self._mode, sizes.whole)
        return max(wanted - self.held_bytes, 0)

    def offload(self, num_bytes: int | None = None) -> None:
        self.adapter.drop_caches()
        self.weights.evict(num_bytes)

    def forward(
        self, ctx: WorkerContext, inputs: Any, loras: Any = None, lora_version: object = None, extra_bytes: int = 0
    ) -> Any:
        """This rank's shard of the output, or None if the layout leaves it idle.

        `loras` are in the adapter's own form. They are read only when `lora_version` differs from the last call's.
        `extra_bytes` are left free beyond the adapter's estimate, as far as offloading weights allows.
        """
        adapter = self.adapter
        self.use_loras(ctx, loras, lora_version)
        work = adapter.workload(ctx, inputs)
        plan = self._plan_call(ctx, inputs, work)
        layout = plan.agreed.choice.layout
        self.weights.shard(plan.agreed.weights.sharded_bytes)
        ctx.note("weights", plan.agreed.weights_note)
        ctx.note("layout", _describe(plan.agreed.choice, ctx.group.size))
        mesh = Mesh.of(ctx.group, layout)
        ctx.idle = mesh is None
        check = adapter.first_use_check(ctx, inputs) if layout.workers > 1 else None
        if mesh is not None:
            own = layout.for_rank(ctx.group.rank)
            working = adapter.activation_bytes(inputs, own) + adapter.scratch_bytes(ctx, inputs, own)
            self._put_weights_before_caches(ctx, working + extra_bytes)
            self.weights.place(ctx.room(self.held_bytes) - working - extra_bytes, keep_blocks=ctx.weights != "stream")
        elif check:
            self.weights.place(0, keep_blocks=False)
        if check:
            with self.weights.running(ctx.check_cancelled):
                check()
        if plan.is_warm and plan.expected_seconds is not None:
            ctx.start_timing(plan.expected_seconds)
        plan.is_warm = True
        if mesh is None:
            for _ in range(adapter.num_passes(inputs, layout)):
                self.weights.idle_pass(ctx.check_cancelled)
            return None
        self._warn_of_disk(ctx)
        with self.weights.running(ctx.check_cancelled):
            return adapter.run_shard(ctx, inputs, mesh)

    def warm_up(self, ctx: WorkerContext, part: float, busy_gpus: list[int]) -> bool:
        """Ahead of the first call, fill that part of the device unless the caller needs it. True if that is all."""
        self.adapter.check_split(ctx)
        if (ctx.roots is None and ctx.device.index in busy_gpus) or ctx.weights not in ("auto", "replicate"):
            return True
        room = int(ctx.room(self.held_bytes) * part)
        if room >= self.weights.budget(0).least:
            self.weights.place(room)
        return not self.missing_bytes

    def resident_bytes(self, ctx: WorkerContext) -> int:
        """What the weights take of the device between calls."""
        return self.held_bytes

    def use_loras(self, ctx: WorkerContext, loras: Any, version: object) -> None:
        if version != self._lora_version:
            self._lora_version, self._plans = _UNKNOWN, {}  # should the change fail half-way
            self.adapter.drop_caches()
            self.lora_files = {}
            self.adapter.set_loras(replace(ctx, located=self.lora_files), loras, self.weights)
            self._lora_version = version

    def _plan_call(self, ctx: WorkerContext, inputs: Any, work: Workload) -> _Plan:
        """All ranks take the same branches here."""
        adapter = self.adapter
        if self._last_job + 1 != ctx.number:
            self._plans.clear()
            adapter.drop_caches()
        self._last_job = ctx.number
        call = (work, adapter.activation_bytes(inputs, Layout()), ctx.layout, ctx.kernels.override, ctx.topology)
        if plan := self._plans.get(call):
            return plan
        adapter.check_split(ctx)
        costs = CallCosts(work, partial(adapter.activation_bytes, inputs), partial(adapter.num_passes, inputs))
        fastest = choose_layout(ctx.layout, work, ctx.topology).layout
        working = costs.activation_bytes(fastest) + adapter.scratch_bytes(ctx, inputs, fastest)
        self._put_weights_before_caches(ctx, working)
        ctx.make_room(self.missing_bytes + working)
        mine = self.weights.budget(ctx.room(self.held_bytes))
        budgets = [Budget(*map(int, numbers)) for numbers in ctx.group.share_numbers(*mine)]
        agreed = plan_call(costs, budgets, ctx.topology, ctx.layout, ctx.weights)
        self._plans[call] = _Plan(agreed, _expected_seconds(ctx, agreed, work))
        return self._plans[call]

    def _put_weights_before_caches(self, ctx: WorkerContext, working_bytes: int) -> None:
        """What a smaller call had room to keep may not fit beside this one."""
        if ctx.room() < self.missing_bytes + working_bytes:
            self.adapter.drop_device_caches()

    def _warn_of_disk(self, ctx: WorkerContext) -> None:
        """Offloading works with any amount of RAM, but without enough it goes at the speed of the disk."""
        hosts, rank, offloaded = ctx.topology.hosts, ctx.group.rank, self.weights.offloaded
        if self._warned_of_disk or not offloaded or rank != hosts.index(hosts[rank]):
            return
        self._warned_of_disk = True
        is_private, neighbours = self.adapter.weights.is_private, hosts.count(hosts[rank])
        needed = sum(weight.stored_bytes * (neighbours if is_private(weight.name) else 1) for weight in offloaded)
        if needed > (ram := memory.total_bytes(torch.device("cpu"))):
            logger.warning(
                "This model streams %s of weights on this host, which has %s of RAM, so every step will read them "
                "from the disk. For more speed, add RAM or GPUs, or use a smaller file.",
                gigabytes(needed),
                gigabytes(ram),
            )


@contextmanager
def streamed(ctx: WorkerContext, model: ModelWeights, working_bytes: int = 0) -> Iterator[None]:
    """Around the only pass through a model, such as a text encoder's. It leaves the device afterwards.

    Streaming moves each block once, as loading would, and needs room for only two of them.
    """
    weights = WeightManager(ctx.group, model)
    ctx.make_room(weights.budget(0).least + working_bytes)
    try:
        weights.place(0, keep_blocks=False)
        with weights.running(ctx.check_cancelled):
            yield
    finally:
        weights.evict()


def _expected_seconds(ctx: WorkerContext, plan: CallPlan, work: Workload) -> float | None:
    layout = plan.choice.layout
    if ctx.group.rank not in layout.ranks:
        return None
    call = estimate(layout, work, ctx.topology)
    shows_speed = plan.fetch_seconds < call.seconds / 2 and not call.is_launch_bound
    return call.busy_seconds[layout.ranks.index(ctx.group.rank)] if shows_speed else 0.0


def _describe(choice: Choice, pool_size: int) -> str:
    reasons = [choice.why]
    if choice.layout.workers > 1 and "asked" not in choice.why and math.isfinite(choice.gain):
        reasons.append(f"estimated {min(choice.gain, choice.layout.workers):.1f}x one worker")
        if choice.gain > choice.layout.workers + 0.05:
            reasons.append("more, counting the weights that one alone would fetch")
    return f"{choice.layout} on {choice.layout.workers} of {pool_size} workers ({'; '.join(filter(None, reasons))})"
