"""A new pool's first job: check one exchange, and measure the devices and links for the planner."""

from __future__ import annotations

import math
import platform
import time
import zlib
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from ...parallel import memory
from ...parallel.attention.chooser import fault_of
from ...parallel.attention.kernels import FUSED_KERNELS, Kernel, Need
from ...parallel.group import Group
from ...parallel.links import STAGED
from ...parallel.topology import Topology

_ENOUGH_SECONDS = 0.03
_SUSTAINED_SECONDS = 1.0
_UNLIKE = 1.25
_USUALLY_TAKEN_BYTES = 2 * 10**9  # by a desktop, the caller's and the worker's contexts, and the reserve
_MOST_BYTES = 1 << 26
# One exchange alone looks too fast: a rank that comes late finds its data there, and buffers swallow what it sends.
_IN_A_ROW = 4
# What a collective costs beyond a bare message: its Python, and under gloo waking threads and waiting for a later rank.
_NCCL_SECONDS, _GLOO_SECONDS = 1e-4, 1.5e-3
_PYTHON_PER_LAUNCH = 2.5  # assumed: a model's modules, views and casts around each launch, against a bare one


def check_exchange(group: Group) -> None:
    """Some machines move wrong data between GPUs without any error."""

    def message(source: int, target: int) -> torch.Tensor:
        return torch.arange(4096 + 3 * source + target, device=group.device) * (source + 1) + target

    expected = [message(peer, group.rank) for peer in range(group.size)]
    got = group.all_to_all([message(group.rank, peer) for peer in range(group.size)], [t.shape for t in expected])
    if not all(map(torch.equal, got, expected)):
        raise RuntimeError("a test message arrived damaged")


def measure(group: Group, hosts: Sequence[str], sharers: int = 1, tells_alike_apart: bool = False) -> Topology:
    """The same figures on every rank. Those of a link are the worst that any rank saw."""
    mine = hosts[group.rank]
    neighbours = [rank for rank, host in enumerate(hosts) if host == mine and rank != group.rank]
    strangers = [rank for rank, host in enumerate(hosts) if host != mine]
    inside = _link_speed(group, neighbours) if len(set(hosts)) < len(hosts) else (math.inf, 0.0)
    between = _link_speed(group, strangers) if strangers else (math.inf, 0.0)
    device, on_gpu = group.device, group.device.type == "cuda"
    kind = zlib.crc32(f"{mine} {device_name(device)}".encode())
    capacity = max(memory.total_bytes(device) - _USUALLY_TAKEN_BYTES, 10**9) // sharers
    flops = _flops(device, _SUSTAINED_SECONDS if tells_alike_apart else 0.0)
    own = kind, capacity, flops, _memory_rate(device), _upload_rate(device), _launch_seconds(device)
    kinds, capacities, speeds, memory_rates, upload_rates, launches = zip(*group.share_numbers(*own), strict=True)
    if on_gpu:
        torch.cuda.empty_cache()

    def best_of_its_kind(figures: Sequence[float]) -> tuple[float, ...]:
        return tuple(max(f for f, other in zip(figures, kinds, strict=True) if other == kind) for kind in kinds)

    # A short test cannot tell like devices apart, and a long one only where they differ clearly.
    best = best_of_its_kind(speeds)
    slowdowns = [
        top / own if tells_alike_apart and top / own > _UNLIKE else 1.0 for own, top in zip(speeds, best, strict=True)
    ]
    topology = Topology(
        min(best),
        *inside,
        tuple(hosts),
        *between,
        upload_rates=upload_rates,
        speeds=best,
        memory_rates=best_of_its_kind(memory_rates),
        launch_seconds=max(launches),
        queues=all(map(math.isfinite, upload_rates)),
        overlaps=not (group.link and group.link.name == STAGED),
        capacities=tuple(map(int, capacities)),
    )
    return topology.slowed(slowdowns)


def usual_need(device: torch.device) -> Need:
    """Self-attention, as the released models run it on `device`."""
    if device.type != "cuda":
        return Need(device, torch.float32, 128)
    return Need(device, torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16, 128)


def willing_kernels(device: torch.device, candidates: Sequence[Kernel] = FUSED_KERNELS) -> list[Kernel]:
    return [kernel for kernel in candidates if kernel.refusal(usual_need(device)) is None]


def fastest_kernels(device: torch.device, candidates: Sequence[Kernel] = FUSED_KERNELS) -> list[str]:
    """The names of the willing kernels, the fastest first. One that fails its check comes last."""
    need, willing = usual_need(device), willing_kernels(device, candidates)
    q = torch.randn(1, 16384 if device.type == "cuda" else 128, 8, need.head_dim, device=device, dtype=need.dtype)

    def seconds(kernel: Kernel) -> float:
        if fault_of(kernel, need):
            return math.inf
        return _fastest(lambda: kernel(q, q, q, None, False, 0.0), device, 5)

    return [kernel.name for kernel in sorted(willing, key=seconds)]


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()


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


def _flops(device: torch.device, sustained_seconds: float) -> float:
    """Of matrix products and attention, three to one, as in a step of a released model."""
    width, dtype = (4096, torch.float16) if device.type == "cuda" else (512, torch.float32)
    x, weight = (torch.randn(1, rows, width, device=device, dtype=dtype) for rows in (width, 6 * width))
    heads = x.unflatten(2, (-1, 128)).transpose(1, 2)

    def work(rounds: int = 1) -> None:
        for _ in range(rounds):
            F.linear(x, weight[0])
            F.scaled_dot_product_attention(heads, heads, heads)

    seconds = _fastest(work, device, 4)
    if rounds := math.ceil(sustained_seconds / seconds):  # long enough to meet a power limit or another program
        seconds = _fastest(lambda: work(rounds), device, 1) / rounds
    return 16 * width**3 / seconds


def _memory_rate(device: torch.device) -> float:
    data = torch.ones(_MOST_BYTES // (1 if device.type == "cuda" else 8), dtype=torch.float32, device=device)
    return 2 * data.nbytes / _fastest(data.neg_, device, 3)


def _launch_seconds(device: torch.device) -> float:
    data = torch.ones(8, device=device)
    return _PYTHON_PER_LAUNCH * _fastest(lambda: [data + 1 for _ in range(100)], device, 3) / 100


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
    return size / elapsed, latency + (_GLOO_SECONDS if group.link and "gloo" in group.link.name else _NCCL_SECONDS)


def _fastest(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
