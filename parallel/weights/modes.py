"""Choosing between replicating, sharding and streaming."""

from __future__ import annotations

from collections.abc import Sequence

from ..memory import gigabytes
from ..workers.resident import Job

_HEADROOM = 0.92
# Below this, gathering a block from other workers is slower than reading it from host memory.
_SHARD_LINK_BYTES_PER_SECOND = 1.5e9


def choose_mode(job: Job, block_bytes: Sequence[int], other_bytes: int, held_bytes: int = 0) -> str:
    """The user's choice, or for "auto" the fastest mode that fits. All ranks must call it; the user is told.

    `other_bytes` is what a rank needs besides the blocks: the remaining weights and the working memory. `held_bytes`
    is what the model has on the device already.
    """
    if job.weights != "auto":
        job.note("weights", f"{job.weights} (as asked)")
        return job.weights
    whole = sum(block_bytes) + other_bytes
    shared = sum(block_bytes) // job.group.size + 2 * max(block_bytes, default=0) + other_bytes
    job.make_room(int(whole / _HEADROOM) - held_bytes)
    free = job.free_bytes(held_bytes)
    fast_link = min(job.machine.bandwidth, job.machine.host_bandwidth) >= _SHARD_LINK_BYTES_PER_SECOND
    if whole <= free * _HEADROOM:
        mode, why = "replicate", f"the model needs {gigabytes(whole)}"
    elif shared <= free * _HEADROOM and fast_link:
        mode, why = "shard", f"the model needs {gigabytes(whole)} whole and {gigabytes(shared)} in shards"
    elif shared <= free * _HEADROOM:
        mode, why = "stream", f"the model needs {gigabytes(whole)}, the link is too slow for shards"
    else:
        mode, why = "stream", f"the model needs {gigabytes(min(shared, whole))} at the least"
    job.note("weights", f"{mode} ({why}, and each worker has {gigabytes(free)} free)")
    return mode
