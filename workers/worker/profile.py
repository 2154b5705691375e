"""A new pool's first job: check one exchange, and measure the devices and links for the planner."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from ...parallel import memory
from ...parallel.group import Group
from ...parallel.planner import Topology

_ENOUGH_SECONDS = 0.03
_MOST_BYTES = 1 << 26
# One exchange alone looks too fast: a rank that comes late finds its data there, and buffers swallow what it sends.
_IN_A_ROW = 4
# What a collective costs beyond a bare message: its Python, and under gloo waking threads and waiting for a later rank.
_NCCL_SECONDS, _GLOO_SECONDS = 1e-4, 1.5e-3


def check_exchange(group: Group) -> None:
    """Some machines move wrong data between GPUs without any error."""

    def message(source: int, target: int) -> torch.Tensor:
        return torch.arange(4096 + 3 * source + target, device=group.device) * (source + 1) + target

    expected = [message(peer, group.rank) for peer in range(group.size)]
    got = group.all_to_all([message(group.rank, peer) for peer in range(group.size)], [t.shape for t in expected])
    if not all(map(torch.equal, got, expected)):
        raise RuntimeError("a test message arrived damaged")


def measure(group: Group, hosts: Sequence[str]) -> Topology:
    """The same figures on every rank: the worst that any rank saw."""
    mine = hosts[group.rank]
    neighbours = [rank for rank, host in enumerate(hosts) if host == mine and rank != group.rank]
    strangers = [rank for rank, host in enumerate(hosts) if host != mine]
    inside = _link_speed(group, neighbours) if len(set(hosts)) < len(hosts) else (math.inf, 0.0)
    between = _link_speed(group, strangers) if strangers else (math.inf, 0.0)
    flops, upload_rates = zip(*group.share_numbers(_flops(group.device), _upload_rate(group.device)), strict=True)
    return Topology(min(flops), *inside, tuple(hosts), *between, upload_rates=upload_rates)


def host_links(group: Group, topology: Topology) -> dict[str, float]:
    """Bytes per second from a worker of each further host to the first host's workers.

    Hosts take turns, because one slow host makes every host look slow when all send at once.
    """
    first, *further = dict.fromkeys(topology.hosts)
    if len(further) < 2:
        return dict.fromkeys(further, topology.host_bandwidth)
    mine, links = topology.hosts[group.rank], {}
    for host in further:
        other_end = {first: host, host: first}.get(mine)
        links[host], _ = _link_speed(group, [rank for rank, each in enumerate(topology.hosts) if each == other_end])
    return links


def _flops(device: torch.device) -> float:
    """Attention is most of a large call, so attention is what is timed."""
    tokens, dtype = (8192, torch.float16) if device.type == "cuda" else (768, torch.float32)
    q = torch.randn(1, 4, tokens, 64, device=device, dtype=dtype)
    return 4 * q.numel() * tokens / _fastest(lambda: F.scaled_dot_product_attention(q, q, q), device, 4)


def _upload_rate(device: torch.device) -> float:
    """Bytes per second from host memory that is not pinned, as a mapped checkpoint is not."""
    if memory.reads_host_memory(device):
        return math.inf
    source = torch.ones(_MOST_BYTES, dtype=torch.uint8, device="cpu")
    target = torch.empty_like(source, device=device)
    return _MOST_BYTES / _fastest(lambda: target.copy_(source), device, 3)


def _link_speed(group: Group, peers: list[int]) -> tuple[float, float]:
    """Bytes per second and latency, while all ranks send to their `peers`. Every rank of the group takes part."""
    # Hosts may differ in size, and both ends of a message must agree on its length.
    most_peers = int(max(number for (number,) in group.share_numbers(len(peers))))

    def seconds(num_bytes: int) -> float:
        message = torch.zeros(max(1, num_bytes // most_peers), dtype=torch.uint8, device=group.device)
        sends, recvs = dict.fromkeys(peers, message), {peer: torch.empty_like(message) for peer in peers}

        def exchange_in_a_row() -> None:
            for _ in range(_IN_A_ROW):
                group.exchange(sends, recvs, "profile").wait()

        mine = _fastest(exchange_in_a_row, group.device, 2) / _IN_A_ROW
        return max(number for (number,) in group.share_numbers(mine))

    latency, size = seconds(64), 1 << 19
    while (elapsed := seconds(size)) < _ENOUGH_SECONDS and size < _MOST_BYTES >> (3 * (group.device.type == "cpu")):
        size *= 4
    return size / elapsed, latency + (_NCCL_SECONDS if group.link and group.link.name == "nccl" else _GLOO_SECONDS)


def _fastest(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
