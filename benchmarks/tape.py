"""Recording what one rank does in a call, on tensors that hold no data: its launches, its exchanges and its waits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ..parallel.hooks import replaced
from ..parallel.links import Transfers
from .allocator import CountingAllocator


class Launch(NamedTuple):
    flops: float
    bytes_moved: float


class Exchange(NamedTuple):
    messages: int
    sent: int
    received: int


class Wait(NamedTuple):
    back: int  # for the exchange that was started so many before the latest


class Graph(NamedTuple):
    """Launches that the host starts as one."""

    launches: tuple[Launch, ...]


Event = Launch | Graph | Exchange | Wait


class Tape(CountingAllocator):
    """Also the rank's link and its graphs' recorder. `sections` are the call's start, its blocks, and its end."""

    name = "tape"
    held_bytes = 0

    def __init__(self) -> None:
        super().__init__()
        self.sections: list[list[Event]] = [[]]
        self._num_exchanges = 0

    def next_section(self, *_: object) -> None:
        self.sections.append([])

    def start(self, sends: Transfers, recvs: Transfers) -> Callable[[], None]:
        sent, received = (sum(tensor.numel() for _, tensor in each) for each in (sends, recvs))
        self.sections[-1].append(Exchange(len(sends) + len(recvs), sent, received))
        number = self._num_exchanges = self._num_exchanges + 1
        return lambda: self.sections[-1].append(Wait(self._num_exchanges - number))

    def mark(self) -> None:
        return None

    @contextmanager
    def recording(self, add: Callable[[Callable[[], object]], None]) -> Iterator[None]:
        launches: list[Any] = []
        with replaced(self, "sections", [launches]):
            yield
        if launches:
            add(lambda: self.sections[-1].append(Graph(tuple(launches))))

    def borrow(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def saw(self, func: Any, inputs: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        name = func.overloadpacket.__name__
        is_launch = (made or func._schema.is_mutable) and "empty" not in name
        if is_launch and any(tensor.is_meta for tensor in (*inputs, *made)):
            # An operation in place also writes its first input, but a copy does not read it.
            written = made or (inputs[:1] if name not in ("copy_", "cat") else [])
            self.sections[-1].append(Launch(_flops(name, inputs, made), sum(map(_bytes, [*inputs, *written]))))


def _flops(name: str, inputs: list[torch.Tensor], made: list[torch.Tensor]) -> float:
    if name in ("linear", "matmul", "mm", "bmm"):
        return 2 * made[0].numel() * inputs[0].shape[-1]
    if "scaled_dot_product" in name:
        return 4 * inputs[0].numel() * inputs[1].shape[2]
    return 0


def _bytes(tensor: torch.Tensor) -> int:
    """A broadcast value is read once."""
    lengths = (length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(lengths) * tensor.element_size()
