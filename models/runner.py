"""One call of a transformer on one rank, for every model: plan the layout, place the weights, run a shard."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ..parallel import memory
from ..parallel.layout import Layout, Mesh
from ..parallel.memory import gigabytes
from ..parallel.planner import Workload, choose_layout
from ..parallel.weights.budget import Budget, Shortage, WeightPlan, plan_weights
from ..parallel.weights.inventory import ModelWeights
from ..parallel.weights.manager import WeightManager
from ..workers.worker.context import ModelRunner, WorkerContext, import_class
from .adapter import ModelAdapter

logger = logging.getLogger("splitreel")

_UNKNOWN = object()


@dataclass
class _Plan:
    """What the ranks have agreed on. It holds for as long as the same call comes again with no other job between."""

    call: tuple[Workload, int, str, str]  # its size, its activations, and the user's wishes
    job_number: int  # of the last call
    layout: Layout
    why: str


class TransformerRunner(ModelRunner):
    """`source` has the `adapter`, named as "models.some.module:Class", and that adapter's own `source`."""

    def __init__(self, ctx: WorkerContext, source: dict[str, Any]) -> None:
        self.adapter: ModelAdapter[Any, Any] = import_class(source["adapter"], ModelAdapter)(ctx, source["source"])
        self.weights = WeightManager(ctx.group, self.adapter.weights)
        self._mode, self._size = ctx.weights, ctx.group.size
        self._lora_version: object = None
        self._plan: _Plan | None = None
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
        plan, room = self._plan_call(ctx, inputs)
        ctx.note("layout", f"{plan.layout} on {plan.layout.workers} of {ctx.group.size} workers ({plan.why})")
        mesh = Mesh.of(ctx.group, plan.layout)
        ctx.idle = mesh is None
        check = adapter.first_use_check(ctx, inputs) if plan.layout.workers > 1 else None
        if mesh is not None:
            working = adapter.activation_bytes(inputs, plan.layout) + adapter.scratch_bytes(ctx, inputs, plan.layout)
            self.weights.place(room - working - extra_bytes, keep_blocks=ctx.weights != "stream")
        elif check:
            self.weights.place(0, keep_blocks=False)
        if check:
            with self.weights.running(ctx.check_cancelled):
                check()
        if mesh is None:
            for _ in range(adapter.num_passes(inputs, plan.layout)):
                self.weights.idle_pass(ctx.check_cancelled)
            return None
        self._warn_of_disk(ctx)
        with self.weights.running(ctx.check_cancelled):
            return adapter.run_shard(ctx, inputs, mesh)

    def resident_bytes(self, ctx: WorkerContext) -> int:
        """What the weights take of the device between calls."""
        return self.held_bytes

    def use_loras(self, ctx: WorkerContext, loras: Any, version: object) -> None:
        if version != self._lora_version:
            self._lora_version, self._plan = _UNKNOWN, None  # should the change fail half-way
            self.adapter.set_loras(ctx, loras, self.weights)
            self._lora_version = version

    def _plan_call(self, ctx: WorkerContext, inputs: Any) -> tuple[_Plan, int]:
        """The plan, and this rank's room for weights and activations. All ranks take the same branches here."""
        adapter, plan = self.adapter, self._plan
        work = adapter.workload(ctx, inputs)
        call = (work, adapter.activation_bytes(inputs, Layout()), ctx.layout, ctx.kernels.override)
        if plan is not None and plan.call == call and plan.job_number + 1 == ctx.number:
            plan.job_number = ctx.number
            return plan, ctx.room(self.held_bytes)

        adapter.check_split(ctx)
        fastest, _ = choose_layout(ctx.layout, work, ctx.topology)
        ctx.make_room(self.missing_bytes + adapter.activation_bytes(inputs, fastest))
        room = ctx.room(self.held_bytes)
        budgets = [Budget(*map(int, numbers)) for numbers in ctx.group.share_numbers(*self.weights.budget(room))]

        @cache
        def weights_under(layout: Layout) -> WeightPlan:
            activations = adapter.activation_bytes(inputs, layout)
            # An idle rank could not know which blocks' shards the others are about to ask for.
            can_shard = work.calls_each_block_once or layout.workers == len(budgets)
            sizes = budgets if can_shard else [budget._replace(shardable=0) for budget in budgets]
            return plan_weights(ctx.weights, sizes, layout.workers, activations, ctx.topology)

        def fetch_seconds(layout: Layout) -> float:
            weights = weights_under(layout)
            return math.inf if weights.shortage else weights.fetch_seconds * adapter.num_passes(inputs, layout)

        layout, why = choose_layout(ctx.layout, work, ctx.topology, fetch_seconds)
        weights, activations = weights_under(layout), adapter.activation_bytes(inputs, layout)
        if weights.shortage:
            raise _does_not_fit(ctx, weights.shortage, activations if weights.shortage.rank < layout.workers else 0)
        self.weights.shard(weights.sharded_bytes)
        ctx.note("weights", _describe(ctx.weights, budgets[: layout.workers], weights, activations))
        self._plan = _Plan(call, ctx.number, layout, why)
        return self._plan, room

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


def _describe(mode: str, budgets: list[Budget], plan: WeightPlan, activations: int) -> str:
    if mode in ("shard", "stream"):
        return f"{mode} (as asked)"
    tightest = min(budgets, key=lambda budget: budget.free - budget.whole)
    needed = tightest.whole + activations
    figures = f"the model needs {gigabytes(needed)}, and the fullest worker has {gigabytes(tightest.free)} free"
    if needed <= tightest.free:
        return "replicate (as asked)" if mode == "replicate" else f"replicate ({figures})"
    source = "the other workers" if plan.sharded_bytes else "host memory"
    return f"partial, the rest fetched from {source} at every step ({figures})"


def _does_not_fit(ctx: WorkerContext, shortage: Shortage, activations: int) -> ValueError:
    ways = [f"set {name} to auto" for name in ("weights", "layout") if getattr(ctx, name) != "auto"]
    ways += ["make the video smaller or shorter", "close other programs that use that device", "add GPUs"]
    return ValueError(
        f"This job does not fit: rank {shortage.rank} needs {gigabytes(shortage.needed)} even with weights offloaded "
        f"({gigabytes(activations)} of it to work in), and has {gigabytes(max(shortage.free, 0))} free. "
        f"You can {', or '.join(ways)}."
    )
