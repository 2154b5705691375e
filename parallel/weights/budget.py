"""What all ranks must agree on about weights: whether a layout fits, what to shard, and what the fetching costs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..topology import Topology

WEIGHT_MODES = ("auto", "replicate", "shard", "stream")


class Budget(NamedTuple):
    """One rank's bytes for one model."""

    free: int  # on its device, counting what this model holds there
    whole: int  # of the weights, if all are kept
    least: int  # of the weights, if every block is fetched from the host
    blocks: int  # the part of `whole` that can be offloaded
    uploads: int  # what crosses from the host if all of that is, with its patches
    shardable: int  # the part of `blocks` that is the same on all ranks
    num_blocks: int


@dataclass(frozen=True)
class Shortage:
    rank: int
    needed: int
    free: int


@dataclass(frozen=True)
class WeightPlan:
    sharded_bytes: int  # of whole weights; each rank keeps 1/N of them
    fetch_seconds: float  # per pass, on the slowest rank
    shortage: Shortage | None = None  # if set, the call does not fit


def plan_weights(mode: str, budgets: Sequence[Budget], working: Mapping[int, int], topology: Topology) -> WeightPlan:
    """`working` has the bytes of activations for each rank that takes part."""
    size = len(budgets)
    sharded = _sharded_bytes(mode, budgets, working, topology)
    gathered = sharded * (size - 1) / size
    gather_seconds = gathered / _peer_rate(topology)
    slowest = gather_seconds
    for rank, budget in enumerate(budgets):
        if rank not in working and not sharded:
            continue
        activations = working.get(rank, 0)
        needed = budget.least + sharded // size + activations
        if needed > budget.free:
            return WeightPlan(sharded, slowest, Shortage(rank, needed, budget.free))
        missing = budget.blocks if mode == "stream" else budget.whole - gathered + activations - budget.free
        if missing > 0 and rank in working and budget.blocks:
            uploaded = min(missing / budget.blocks, 1.0) * budget.uploads
            slowest = max(slowest, gather_seconds + uploaded / topology.upload_rate(rank))
    return WeightPlan(sharded, slowest)


def _sharded_bytes(mode: str, budgets: Sequence[Budget], working: Mapping[int, int], topology: Topology) -> int:
    """Freeing a byte costs one byte's transfer per pass, from peers or from the host. So the faster source wins."""
    size, first = len(budgets), budgets[0]
    if mode == "shard":
        return first.shardable
    peers_are_faster = all(_peer_rate(topology) > topology.upload_rate(rank) for rank in range(size))
    if mode != "auto" or len(working) < size or not first.num_blocks or not peers_are_faster:
        return 0
    # A sharded byte frees the other ranks' parts of it, less its share of the two blocks in transit.
    freed_per_byte = (size - 1) / size - 2 / first.num_blocks
    shortfall = min(budget.whole + working[rank] - budget.free for rank, budget in enumerate(budgets))
    room = min(budget.free - working[rank] - budget.least for rank, budget in enumerate(budgets))
    if freed_per_byte <= 0 or shortfall <= 0:
        return 0
    return int(max(0, min(first.shardable, shortfall / freed_per_byte, room * size)))


def _peer_rate(topology: Topology) -> float:
    return min(topology.bandwidth, topology.host_bandwidth)
