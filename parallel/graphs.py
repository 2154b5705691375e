"""Piecewise graphs: a function's launches, recorded as the stretches between its exchanges, and replayed.

A replay makes the same exchanges in the same order as the function. Recording and checking make none. So each rank
chooses for itself between the function and its replay, and no choice leaves another rank waiting.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .group import Group, as_bytes
from .hooks import replaced
from .packet import map_leaves

Messages = Mapping[int, Tensor]  # by peer
Stretch = Callable[[], object]
Exchange = Callable[[int, Messages, Messages, str], Any]  # `Group.exchange`, with the group's index ahead

_cuda_recorders: weakref.WeakSet[CudaRecorder] = weakref.WeakSet()


class Recorder(Protocol):
    """Its stretches share their memory: what one function made is gone once another is replayed."""

    held_bytes: int

    def recording(self, add: Callable[[Stretch], None]) -> AbstractContextManager[None]:
        """Around one stretch, which goes to `add` unless it is empty. What the code inside computes is undefined."""

    def borrow(self, tensor: Tensor) -> Tensor:
        """The same memory, which later stretches may use again once `tensor` is gone."""


class _Start(NamedTuple):
    group: int
    sends: Messages
    recvs: Messages
    name: str


class Recording:
    """Of `function`, which reads the same tensors at every replay and exchanges only through `groups`."""

    def __init__(self, function: Callable[[], object], groups: Sequence[Group], recorder: Recorder) -> None:
        actions: list[Stretch | _Start | int] = []  # a number waits for the exchange that started at that place
        stretch = ExitStack()

        def between_stretches(action: _Start | int) -> int:
            stretch.close()
            actions.append(action)
            stretch.enter_context(recorder.recording(actions.append))
            return len(actions) - 1

        def exchange(index: int, sends: Messages, recvs: Messages, name: str) -> object:
            rank = groups[index].rank
            if rank in recvs:
                recvs[rank].copy_(sends[rank])
            messages = [{peer: tensor.contiguous() for peer, tensor in _far(sends, rank).items()}, _far(recvs, rank)]
            place = between_stretches(_Start(index, *map_leaves(messages, recorder.borrow), name))  # type: ignore[call-arg]

            def wait() -> None:
                between_stretches(place)
                messages.clear()  # only now may their memory be used again

            return SimpleNamespace(wait=wait)

        with _exchanging(groups, exchange), stretch:
            stretch.enter_context(recorder.recording(actions.append))
            self._output = map_leaves(function(), recorder.borrow)
        self._actions = actions

    def replay(self, groups: Sequence[Group]) -> Any:
        """A copy of the function's result."""
        output = self._play(lambda index, *arguments: groups[index].exchange(*arguments))
        return map_leaves(output, Tensor.clone)

    def check(self, function: Callable[[], object], groups: Sequence[Group]) -> tuple[Any, bool]:
        """Run `function`, and then a replay that is fed the messages which it received.

        Returns the function's result, and whether the replay's result and messages have the same bits.
        """
        sent: list[Tensor] = []
        received: list[dict[int, Tensor]] = []
        replayed: list[Tensor] = []

        def overhear(index: int, sends: Messages, recvs: Messages, name: str) -> object:
            group, copies = groups[index], dict[int, Tensor]()
            sent.extend(map(Tensor.clone, _far(sends, group.rank).values()))
            received.append(copies)
            pending = Group.exchange(group, sends, recvs, name)

            def wait() -> None:
                pending.wait()
                copies.update(map_leaves(_far(recvs, group.rank), Tensor.clone))

            return SimpleNamespace(wait=wait)

        def feed(_index: int, sends: Messages, recvs: Messages, _name: str) -> object:
            replayed.extend(map(Tensor.clone, sends.values()))
            copies = received.pop(0)
            return SimpleNamespace(wait=lambda: [recvs[peer].copy_(copies[peer]) for peer in recvs])

        with _exchanging(groups, overhear):
            output = function()
        try:
            replayed += tree_leaves(self._play(feed))
        except (LookupError, RuntimeError):  # the function has made other exchanges this time
            return output, False
        return output, same_bits([*sent, *tree_leaves(output)], replayed)

    def _play(self, exchange: Exchange) -> object:
        pending = {}
        for place, action in enumerate(self._actions):
            if isinstance(action, _Start):
                pending[place] = exchange(*action)
            elif isinstance(action, int):
                pending.pop(action).wait()
            else:
                action()
        return self._output


def same_bits(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    """Synchronises the host."""
    pairs = zip(these, those, strict=False)
    return len(these) == len(those) and all(torch.equal(*(as_bytes(t.contiguous()) for t in pair)) for pair in pairs)


def _far(messages: Messages, rank: int) -> dict[int, Tensor]:
    return {peer: tensor for peer, tensor in messages.items() if peer != rank}


@contextmanager
def _exchanging(groups: Sequence[Group], exchange: Exchange) -> Iterator[None]:
    with ExitStack() as stack:
        for index, group in enumerate(groups):
            stack.enter_context(replaced(group, "exchange", partial(exchange, index)))
        yield


def recorder_for(device: torch.device) -> Recorder:
    return CudaRecorder(device) if device.type == "cuda" else OperationRecorder()


def pooled_bytes() -> int:
    """What this process's CUDA graphs hold. torch counts it as cached, but gives it to nothing else."""
    return sum(recorder.held_bytes for recorder in _cuda_recorders)


class CudaRecorder:
    """CUDA graphs in one memory pool. `torch.cuda.graph` would wait for the device and empty its cache for each."""

    def __init__(self, device: torch.device) -> None:
        if (allocator := torch.cuda.get_allocator_backend()) != "native":
            raise RuntimeError(f"graphs cannot share memory under torch's {allocator} allocator")
        self.held_bytes, self._device = 0, device
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # empty ones too, as the pool ends with its last graph
        # cuBLAS keeps a workspace for each stream, which may end with that stream's graphs or else never.
        # So no two recorders share a stream, and those of past ones are used again.
        taken, streams = [other._stream for other in _cuda_recorders], map(partial(_stream, device), count())
        self._stream: torch.cuda.Stream = next(stream for stream in streams if stream not in taken)
        _cuda_recorders.add(self)

    @contextmanager
    def recording(self, add: Callable[[Stretch], None]) -> Iterator[None]:
        graph, reserved = torch.cuda.CUDAGraph(), self._reserved()
        self._graphs.append(graph)
        with torch.cuda.stream(self._stream), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            # Other threads, such as the heartbeat's, go on querying events.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            # Waiting for the device would break the capture. This makes torch raise before it tries.
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
                self._end(graph)
        self.held_bytes += max(self._reserved() - reserved, 0)
        if not any("Graph is empty" in str(warning.message) for warning in caught):
            add(graph.replay)

    def borrow(self, tensor: Tensor) -> Tensor:
        return unowned(tensor)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Up to torch 2.12 the allocator goes on as if the broken capture were under way, and then frees nothing.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            raise

    def _reserved(self) -> int:
        return torch.cuda.memory_stats_as_nested_dict(self._device)["reserved_bytes"]["all"]["current"]


@functools.cache
def _stream(device: torch.device, _number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def unowned(tensor: Tensor) -> Tensor:
    """A view that does not keep its memory from the allocator."""
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


class OperationRecorder(TorchDispatchMode):
    """Stands in for CUDA graphs on other devices. It saves no time, and goes wrong where they would.

    A replay runs none of the function's Python, and reads and writes the very tensors that were recorded.
    """

    def __init__(self) -> None:
        super().__init__()
        self.held_bytes = 0
        self._operations: list[Stretch] = []

    @contextmanager
    def recording(self, add: Callable[[Stretch], None]) -> Iterator[None]:
        operations = self._operations = []
        with self:
            yield
        if operations:
            add(lambda: [operation() for operation in operations])

    def borrow(self, tensor: Tensor) -> Tensor:
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a quantised tensor, whose own operations then come here
        operation = partial(func, *args, **kwargs or {})
        result = operation()
        if isinstance(result, (bool, int, float)):
            raise RuntimeError(f"{func} reads a value on the host")
        given = {leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        results = enumerate(tree_leaves(result))
        made = {at: each for at, each in results if isinstance(each, Tensor) and each.untyped_storage() not in given}
        self.held_bytes += sum(tensor.nbytes for tensor in made.values())
        if "empty" not in func.__name__ and (made or func._schema.is_mutable):
            self._operations.append(partial(_run_into, operation, made))
        return result


def _run_into(operation: Stretch, targets: Mapping[int, Tensor]) -> None:
    results = tree_leaves(operation())
    for at, target in targets.items():
        target.copy_(results[at])
