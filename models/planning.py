"""The plan for one call of a transformer: its layout and its weights, priced together."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from ..parallel.estimate import Workload
from ..parallel.layout import Layout
from ..parallel.memory import gigabytes
from ..parallel.planner import Choice, choose_layout
from ..parallel.topology import Topology
from ..parallel.weights.budget import Budget, WeightPlan, plan_weights


@dataclass(frozen=True)
class CallCosts:
    """What an adapter says of one call."""

    work: Workload
    activation_bytes: Callable[[Layout], int]
    num_passes: Callable[[Layout], int] = lambda layout: 1


@dataclass(frozen=True)
class CallPlan:
    choice: Choice
    weights: WeightPlan
    fetch_seconds: float
    weights_note: str


def plan_call(costs: CallCosts, budgets: Sequence[Budget], topology: Topology, layout: str, weights: str) -> CallPlan:
    """`layout` and `weights` are the user's wishes. Raises ValueError if the call fits in no way that they allow.

    The layout decides the result's last bits, so it is chosen for the devices' capacities. The memory that is free
    just now decides where the weights lie, and has a say in the layout only if the usual one would not fit.
    """
    now = _Pricing(costs, budgets, topology, weights)
    capacities = topology.capacities or [budget.free for budget in budgets]
    usual = [budget._replace(free=capacity) for budget, capacity in zip(budgets, capacities, strict=True)]
    choice = _Pricing(costs, usual, topology, weights).choose(layout)
    if now.weights_under(choice.layout).shortage:
        why = f"the usual {choice.layout} does not fit in the memory that is free now, so the last bits may differ"
        choice = replace(now.choose(layout), why=why)
    plan, working = now.weights_under(choice.layout), now.working_bytes(choice.layout)
    if shortage := plan.shortage:
        ways = [f"set {name} to auto" for name, wish in (("weights", weights), ("layout", layout)) if wish != "auto"]
        ways += ["make the video smaller or shorter", "close other programs that use that device", "add GPUs"]
        raise ValueError(
            f"This job does not fit: rank {shortage.rank} needs {gigabytes(shortage.needed)} even with weights "
            f"offloaded ({gigabytes(working.get(shortage.rank, 0))} of it to work in), and has "
            f"{gigabytes(max(shortage.free, 0))} free. You can {', or '.join(ways)}."
        )
    return CallPlan(choice, plan, now.fetch_seconds(choice.layout), _describe(weights, budgets, plan, working))


class _Pricing:
    """Layouts and their weights, under one set of budgets."""

    def __init__(self, costs: CallCosts, budgets: Sequence[Budget], topology: Topology, mode: str) -> None:
        self._costs, self._budgets, self._topology, self._mode = costs, budgets, topology, mode

    def choose(self, wish: str) -> Choice:
        budgets, costs = self._budgets, self._costs
        is_short = any(budget.whole + costs.activation_bytes(Layout()) > budget.free for budget in budgets)
        rooms = [budget.free - budget.least for budget in budgets] if is_short else []
        return choose_layout(wish, costs.work, self._topology, self.fetch_seconds, rooms)

    def working_bytes(self, layout: Layout) -> dict[int, int]:
        activation_bytes = cache(self._costs.activation_bytes)
        return {rank: activation_bytes(layout.for_rank(rank)) for rank in layout.ranks}

    def weights_under(self, layout: Layout) -> WeightPlan:
        # An idle rank could not know which blocks' shards the others are about to ask for.
        can_shard = self._costs.work.calls_each_block_once or layout.workers == len(self._budgets)
        sizes = self._budgets if can_shard else [budget._replace(shardable=0) for budget in self._budgets]
        return plan_weights(self._mode, sizes, self.working_bytes(layout), self._topology)

    def fetch_seconds(self, layout: Layout) -> float:
        plan = self.weights_under(layout)
        return math.inf if plan.shortage else plan.fetch_seconds * self._costs.num_passes(layout)


def _describe(mode: str, budgets: Sequence[Budget], plan: WeightPlan, working: dict[int, int]) -> str:
    if mode in ("shard", "stream"):
        return f"{mode} (as asked)"
    rank = min(working, key=lambda rank: budgets[rank].free - budgets[rank].whole - working[rank])
    needed, free = budgets[rank].whole + working[rank], budgets[rank].free
    figures = f"the model needs {gigabytes(needed)}, and the fullest worker has {gigabytes(free)} free"
    if needed <= free:
        return "replicate (as asked)" if mode == "replicate" else f"replicate ({figures})"
    source = "the other workers" if plan.sharded_bytes else "host memory"
    return f"partial, the rest fetched from {source} at every step ({figures})"
