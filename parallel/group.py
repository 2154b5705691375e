"""A set of ranks, and the collectives between them.

All collectives are built on one asynchronous primitive, `Group.exchange`. So sizes may be uneven or zero, any dtype
travels, and a subgroup is only a list of ranks: making one costs nothing and involves nobody else.
"""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise

import torch

from .links import Link, StreamMark, Transfers


def split_evenly(total: int, parts: int) -> list[range]:
    """Cut 0..total into consecutive runs whose lengths differ by at most one, the longer ones first."""
    return _runs([total // parts + (index < total % parts) for index in range(parts)])


def split_by_speed(total: int, speeds: Sequence[float], least: int = 0) -> list[range]:
    """Cut 0..total into consecutive runs that workers of these speeds finish together, as nearly as can be.

    Each gets `least`, if there is enough for that. With equal speeds the runs are those of `split_evenly`.
    """
    least, parts = min(least, total // len(speeds)), range(len(speeds))
    spare, overall = total - least * len(speeds), sum(speeds)
    lengths = [max(least, int(spare * speed / overall)) for speed in speeds]
    for _ in range(total - sum(lengths)):
        lengths[min(parts, key=lambda part: (lengths[part] + 1) / speeds[part])] += 1
    return _runs(lengths)


def _runs(lengths: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]


def take(tensor: torch.Tensor, dim: int, run: range) -> torch.Tensor:
    """The view of `tensor` that `run` covers along `dim`."""
    return tensor.narrow(dim, run.start, len(run))


class Traffic:
    """What one rank has exchanged since `reset`. A group and its subgroups share one."""

    def __init__(self) -> None:
        self.in_flight: list[Pending] = []
        self.waiting_since: float | None = None
        self._settling = threading.Lock()
        self.reset()

    def reset(self) -> None:
        self.collectives: Counter[str] = Counter()
        self.bytes_sent: Counter[str] = Counter()
        # Messages per peer. Once a job has ended, each rank's `sent` must mirror its peers' `received`.
        self.sent: Counter[int] = Counter()
        self.received: Counter[int] = Counter()
        self.wait_seconds = 0.0
        self.uploaded_bytes = 0  # of weights, from the host to the device
        # The marks before and after each wait that the GPU's stream has yet to get past.
        self.stream_waits: deque[tuple[StreamMark, StreamMark]] = deque()
        self.stream_is_waiting = False  # as of the last `settle`

    @torch.inference_mode()  # a staged transfer ends with a copy into one of the job's tensors
    def drain(self) -> None:
        """Finish every transfer that a job started and left behind."""
        while self.in_flight:
            self.in_flight[0].wait()

    def settle(self) -> None:
        """Add the waits that the GPU's stream has got past. From any thread, and without holding up the GPU."""
        with self._settling:
            waits = self.stream_waits
            while waits and waits[0][1].query():
                before, after = waits.popleft()
                self.wait_seconds += before.elapsed_time(after) / 1000
            self.stream_is_waiting = bool(waits) and waits[0][0].query()


class Pending:
    """Transfers under way. Their tensors must not be read or written until `wait` has returned."""

    def __init__(self, traffic: Traffic, link: Link | None, sends: Transfers = (), recvs: Transfers = ()) -> None:
        self._traffic, self._link = traffic, link
        self._tensors: object = (sends, recvs)  # kept alive until the wait
        if link is not None:
            traffic.waiting_since = time.monotonic()  # NCCL blocks here while it first connects to a peer
            try:
                self._wait: Callable[[], None] | None = link.start(sends, recvs)
            finally:
                traffic.waiting_since = None
            traffic.in_flight.append(self)

    def wait(self) -> None:
        link, self._link = self._link, None
        if link is None:
            return
        assert self._wait is not None
        traffic = self._traffic
        traffic.in_flight.remove(self)
        before = link.mark()
        traffic.waiting_since = start = time.monotonic()
        try:
            self._wait()
        finally:
            traffic.waiting_since = self._tensors = self._wait = None
        after = link.mark()
        if before is None or after is None:
            traffic.wait_seconds += time.monotonic() - start
        else:
            traffic.stream_waits.append((before, after))


class Group:
    """Some ranks of a pool, numbered from 0. `Group.alone(device)` is a group of one that needs no link."""

    def __init__(
        self,
        link: Link | None,
        members: Sequence[int],
        rank: int,
        device: torch.device,
        traffic: Traffic | None = None,
        weights_link: Link | None = None,
    ) -> None:
        self.link, self.weights_link = link, weights_link or link
        self.members, self.rank, self.device = tuple(members), rank, device
        self.size = len(self.members)
        self.traffic = traffic or Traffic()

    @classmethod
    def alone(cls, device: torch.device | str = "cpu") -> Group:
        return cls(None, [0], 0, torch.device(device))

    def subgroup(self, ranks: Sequence[int]) -> Group:
        """The group of `ranks`, which must include this one."""
        members = [self.members[rank] for rank in ranks]
        return Group(self.link, members, list(ranks).index(self.rank), self.device, self.traffic, self.weights_link)

    def for_weights(self) -> Group:
        """The same ranks on the link for weights, whose transfers do not hold up this group's."""
        return Group(self.weights_link, self.members, self.rank, self.device, self.traffic)

    def exchange(self, sends: Mapping[int, torch.Tensor], recvs: Mapping[int, torch.Tensor], name: str) -> Pending:
        """Start one collective: `sends[peer]` goes to `peer`, and the contiguous `recvs[peer]` is filled by it.

        Ranks must start their collectives in the same order. Empty tensors do not travel. `name` labels the counts.
        """
        if self.rank in recvs:
            recvs[self.rank].copy_(sends[self.rank])
        outgoing = [(self.members[p], as_bytes(t.contiguous())) for p, t in sends.items() if self._travels(p, t)]
        incoming = [(self.members[p], as_bytes(t)) for p, t in recvs.items() if self._travels(p, t)]
        traffic = self.traffic
        if self.link is None or not (outgoing or incoming):
            return Pending(traffic, None)
        traffic.collectives[name] += 1
        traffic.bytes_sent[name] += sum(tensor.numel() for _, tensor in outgoing)
        traffic.sent.update(peer for peer, _ in outgoing)
        traffic.received.update(peer for peer, _ in incoming)
        return Pending(traffic, self.link, outgoing, incoming)

    def all_to_all(
        self, sends: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]], name: str = "all_to_all"
    ) -> list[torch.Tensor]:
        """Send `sends[peer]` to each peer, and return what each sent here, which has `shapes[peer]`."""
        recvs = [sends[0].new_empty(tuple(shape)) for shape in shapes]
        self.exchange(dict(enumerate(sends)), dict(enumerate(recvs)), name).wait()
        return recvs

    def all_gather(
        self, tensor: torch.Tensor, dim: int = 0, lengths: Sequence[int] | None = None, name: str = "all_gather"
    ) -> torch.Tensor:
        """Join every rank's tensor along `dim`, in rank order. Give `lengths` where they differ."""
        if self.size == 1:
            return tensor
        dim %= tensor.ndim
        lengths = lengths or [tensor.shape[dim]] * self.size
        shapes = [(*tensor.shape[:dim], length, *tensor.shape[dim + 1 :]) for length in lengths]
        return torch.cat(self.all_to_all([tensor.contiguous()] * self.size, shapes, name), dim)

    def share_numbers(self, *numbers: float) -> list[list[float]]:
        """Every rank's numbers, on every rank, so that all can take the same decision. Synchronises the host."""
        if self.size == 1:
            return [list(numbers)]
        mine = torch.tensor([numbers], dtype=torch.float64, device=self.device)
        return self.all_gather(mine, name="numbers").tolist()

    def _travels(self, peer: int, tensor: torch.Tensor) -> bool:
        return peer != self.rank and tensor.numel() > 0


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat uint8 view of a contiguous tensor."""
    if not tensor.is_contiguous():
        raise ValueError(f"A tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()} is not contiguous")
    # view() keeps the odd stride that a one-element tensor may have, and then refuses to change its dtype.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
