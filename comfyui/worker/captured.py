"""Replays a network's blocks as piecewise CUDA graphs, where the host would otherwise set the pace.

A block that is called alike for the second time is recorded. Its next step is compared with a replay, bit for bit.
Later ones are replayed. Until then, and after any fault, the result is the block's own.
"""

from __future__ import annotations

import copy
import functools
import logging
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from comfy import cli_args
from torch import Tensor, nn

from ...parallel import graphs
from ...parallel.estimate import Workload, estimate
from ...parallel.group import Group
from ...parallel.hooks import replaced
from ...parallel.layout import Layout
from ...parallel.planner import choose_layout
from ...parallel.topology import Topology
from ...workers.worker.context import WorkerContext
from ..family import Family
from ..shared.calls import ComfyInputs
from ..step import Forward, Step
from .splitter import Splitter

logger = logging.getLogger("splitreel")

_EAGER_CALLS = 3  # before the first replay
_RECORDING_CALLS = 2  # what recording and comparing cost, in eager calls
_MOST_KINDS = 8  # of calls, for each block
_MOST_SIGHTINGS = 10_000  # in case an option changes at every step
_STEP_STATE = ("notes", "pattern")  # what blocks read of the step, beside their arguments
_FOR_SAMPLERS = ("uuids", "cond_or_uncond", "sigmas", "sample_sigmas")  # options that no stock block reads
_PLAIN = (type(None), bool, int, float, str, range, torch.dtype, torch.device, frozenset)


def has_closed_blocks(family: Family) -> bool:
    """Whether they read only arguments and kept weights. What a layer on demand gives them comes by another way."""
    return set(family.on_demand).isdisjoint(module for block in family.all_blocks for module in block.modules())


def can_capture(ctx: WorkerContext, inputs: ComfyInputs) -> bool:
    """Other packs' code, GGUF's included, must run at every step, and a compiler has graphs of its own."""
    is_stock = not (inputs["patches"] or inputs["compile"] or inputs["dequantiser"])
    return is_stock and ctx.topology.queues and not getattr(cli_args.args, "disable_cuda_graphs", False)


@functools.lru_cache(32)
def share_saved(layout: Layout, work: Workload, topology: Topology) -> float:
    """Of an eager call's time, by replaying it."""
    eager = estimate(layout, work, topology)
    if not eager.is_launch_bound:
        return 0.0
    return 1 - estimate(layout, replace(work, launches=0), topology).seconds / eager.seconds


@functools.lru_cache(32)
def as_planned(work: Workload, topology: Topology, steps: int) -> Workload:
    """Without the blocks' own launches, if the layout that suits replays wins even in the sampling that records them.

    That layout must also beat one worker without them, as any rank may have to do without.
    """
    light = replace(work, launches=0)
    eager, replayed = (choose_layout("auto", each, topology) for each in (work, light))
    unrecorded = estimate(replayed.layout, work, topology).seconds
    first_sampling = (_EAGER_CALLS + 1) * unrecorded + (steps - _EAGER_CALLS + 1) * replayed.seconds
    is_safe = unrecorded <= estimate(Layout(), work, topology).seconds
    will_record = (steps - _EAGER_CALLS) * share_saved(replayed.layout, work, topology) >= _RECORDING_CALLS
    return light if is_safe and will_record and first_sampling < steps * eager.seconds else work


def for_planner(ctx: WorkerContext, inputs: ComfyInputs, work: Workload) -> Workload:
    """Of a call that can be captured."""
    sigmas = inputs["arguments"]["transformer_options"].get("sample_sigmas")
    return work if sigmas is None else as_planned(work, ctx.topology, len(sigmas) - 1)


@dataclass(frozen=True)
class Call:
    """One call of the network."""

    device: torch.device
    key: Hashable  # all that decides what blocks launch, beside their arguments and weights
    share_saved: float
    steps_left: int = 0  # of the sampling, after this one
    sigma: float | None = None
    working_bytes: Callable[[], int] = lambda: 0
    spare_bytes: Callable[[], int] = lambda: sys.maxsize
    note: Callable[[str], None] = logger.debug

    @classmethod
    def of(
        cls,
        ctx: WorkerContext,
        inputs: ComfyInputs,
        layout: Layout,
        work: Workload | None,
        working_bytes: Callable[[], int],
        spare_bytes: Callable[[], int],
    ) -> Call:
        """`work` is None for a call that cannot be captured."""
        options = inputs["arguments"]["transformer_options"]
        sigmas, now = options.get("sample_sigmas"), options.get("sigmas")
        sigma = float(now.min()) if work and isinstance(now, Tensor) else None
        settings = work and repr([value for name, value in inputs.items() if name != "arguments"])
        return cls(
            ctx.device,
            (layout, work, ctx.topology, ctx.kernels, settings),
            share_saved(layout, work, ctx.topology) if work else 0.0,
            0 if sigmas is None or sigma is None else int((sigmas[:-1] < sigma).sum()),
            sigma,
            working_bytes,
            spare_bytes,
            partial(ctx.note, "graphs"),
        )


class _Buffer:
    """A copy of an argument, whose tensors stay where they are. All blocks share it."""

    def __init__(self, value: object, tensors: Sequence[Tensor]) -> None:
        self.tensors = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in tensors]
        self.value = copy.deepcopy(value, dict(zip(map(id, tensors), self.tensors, strict=True)))

    def fill(self, tensors: Sequence[Tensor]) -> None:
        for target, source in zip(self.tensors, tensors, strict=True):
            if 0 in source.stride():  # a broadcast value is written once
                shape = [
                    size if step else min(size, 1) for size, step in zip(source.shape, source.stride(), strict=True)
                ]
                target, source = target.as_strided(shape, source.stride()), source.as_strided(shape, source.stride())
            target.copy_(source)


@dataclass
class _Graph:
    recording: graphs.Recording
    weights: list[tuple[dict[str, Any], str, weakref.ref[Tensor]]]  # that it reads, and their places in the modules
    sigma: float | None  # when it was recorded
    is_checked: bool = False


class CapturedBlocks:
    """One rank's graphs of one network."""

    def __init__(self) -> None:
        self.is_resident: Callable[[], bool] = lambda: True  # no weight is fetched during a call
        self.fault: str | None = None  # after which nothing more is recorded
        self._recorder: graphs.Recorder | None = None
        self._graphs: dict[nn.Module, dict[Any, _Graph]] = {}
        self._buffers: dict[Hashable, _Buffer] = {}
        self._sightings: Counter[int] = Counter()
        self._last_key: Hashable = None
        # Of the present call:
        self._filled: dict[Hashable, list[Tensor]] = {}  # what the buffers are copies of
        self._replayed = 0

    @property
    def held_bytes(self) -> int:
        tensors = (tensor for buffer in self._buffers.values() for tensor in buffer.tensors)
        return sum(t.untyped_storage().nbytes() for t in tensors) + (self._recorder.held_bytes if self._recorder else 0)

    def clear(self) -> None:
        self._recorder = None
        for table in (self._graphs, self._buffers, self._filled, self._sightings):
            table.clear()

    @contextmanager
    def applied(self, splitter: Splitter, call: Call) -> Iterator[bool]:
        """Around every call. Yields whether its blocks may be recorded or replayed."""
        last, self._last_key = self._last_key, call.key
        is_tight = (
            (call.key != last or not call.share_saved) and self.held_bytes and self.held_bytes > call.spare_bytes()
        )
        is_resident = bool(call.share_saved or self._graphs) and self.is_resident()
        if is_tight or not is_resident:
            self.clear()
        if self.fault or not is_resident or not call.share_saved:
            yield False
            return
        self._replayed = 0
        try:
            with replaced(splitter, "compile", lambda forward: partial(self._run, call, forward)):
                yield True
        finally:
            self._filled.clear()
        if self._replayed:
            call.note(
                f"{self._replayed} blocks are replayed, as launching their kernels would take longer than they run"
            )

    def _run(self, call: Call, forward: Forward, block: nn.Module, /, *args: object, **kwargs: Any) -> object:
        eager, step = partial(forward, block, *args, **kwargs), Step.current
        if self.fault:
            return eager()
        values: dict[object, Any] = dict((*enumerate(args), *kwargs.items()))
        if options := kwargs.get("transformer_options"):
            values["transformer_options"] = {name: options[name] for name in options if name not in _FOR_SAMPLERS}
        values |= {(name,): getattr(step, name) for name in _STEP_STATE if step}
        inputs = {}
        for name, value in values.items():
            tensors: list[Tensor] = []
            inputs[name, _describe(value, tensors)] = tensors
        key = (call.key, step and step.num_tokens, *inputs)
        groups = (step.mesh.sequence, step.mesh.ring, step.mesh.ulysses) if step else ()
        graph = self._graphs.get(block, {}).get(key)
        if graph and not all(table.get(name) is weight() for table, name, weight in graph.weights):
            graph = None
            self.clear()
        if graph is None:
            output = eager()
            if self._is_due(call, block, key, inputs):
                self._record(call, partial(forward, block), key, values, inputs, groups)
            return output
        if not graph.is_checked and call.sigma is not None and call.sigma == graph.sigma:
            return eager()  # a timestep that the recording has frozen would not show yet
        self._fill(inputs)
        if graph.is_checked:
            self._replayed += 1
            return graph.recording.replay(groups)
        output, graph.is_checked = graph.recording.check(eager, groups)
        if not graph.is_checked:
            self._give_up(call, "a replay gave other bits than its block")
        return output

    def _fill(self, inputs: dict[Any, list[Tensor]]) -> None:
        """Most arguments are the same for all blocks. The first holds the tokens, and blocks write to it."""
        for place, (name, tensors) in enumerate(inputs.items()):
            if tensors and (not place or [*map(id, tensors)] != [*map(id, self._filled.get(name, ()))]):
                self._buffers[name].fill(tensors)
                self._filled[name] = tensors

    def _is_due(self, call: Call, block: nn.Module, key: Hashable, inputs: dict[Any, list[Tensor]]) -> bool:
        """Whether recording will pay within this sampling, or would have paid by now, and fits in memory."""
        if len(self._sightings) > _MOST_SIGHTINGS:
            self._sightings.clear()
        sighting = hash((block, key))
        self._sightings[sighting] += 1
        seen = self._sightings[sighting]
        if seen < 2 or max(call.steps_left - 1, seen) * call.share_saved < _RECORDING_CALLS:
            return False
        if len(kinds := self._graphs.get(block, {})) >= _MOST_KINDS:
            if all(other[0] != call.key for other in kinds):  # they are all of earlier videos
                self.clear()
            return False
        fresh = [tensor for name in inputs if name not in self._buffers for tensor in inputs[name]]
        needed = sum(tensor.untyped_storage().nbytes() for tensor in fresh)
        return not fresh or self.held_bytes + needed + call.working_bytes() <= call.spare_bytes()

    def _record(
        self,
        call: Call,
        forward: partial[Tensor],
        key: Hashable,
        values: dict[object, Any],
        inputs: dict[Any, list[Tensor]],
        groups: Sequence[Group],
    ) -> None:
        """After the block has run, so that its kernels have been chosen and loaded."""
        block, step = forward.args[0], Step.current
        try:
            for name, tensors in inputs.items():
                if name not in self._buffers:
                    self._buffers[name] = _Buffer(values[name[0]], tensors)
            fixed = {name[0]: self._buffers[name].value for name in inputs}
            args = [value for name, value in fixed.items() if isinstance(name, int)]
            kwargs = {name: value for name, value in fixed.items() if isinstance(name, str)}
            self._recorder = self._recorder or graphs.recorder_for(call.device)
            with ExitStack() as stack:
                for name in (*_STEP_STATE, "relay") if step else ():
                    stack.enter_context(replaced(step, name, fixed.get((name,))))
                recording = graphs.Recording(partial(forward, *args, **kwargs), groups, self._recorder)
        except Exception as error:
            self._give_up(call, f"recording failed: {type(error).__name__}: {str(error).strip()[:200]}")
            return
        tables = [table for module in block.modules() for table in (module._parameters, module._buffers)]
        weights = [(table, name, weakref.ref(t)) for table in tables for name, t in table.items() if t is not None]
        self._graphs.setdefault(block, {})[key] = _Graph(recording, weights, call.sigma)

    def _give_up(self, call: Call, fault: str) -> None:
        self.fault = fault
        self.clear()
        logger.warning("This model runs without CUDA graphs, which gives the same result more slowly: %s", fault)
        call.note(f"none ({fault})")


def _describe(value: Any, tensors: list[Tensor]) -> object:
    """A key for all of `value` but the contents of its tensors, which are added to `tensors`."""
    if isinstance(value, Tensor):
        if (place := next((at for at, other in enumerate(tensors) if other is value), None)) is not None:
            return Tensor, place
        tensors.append(value)
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, FunctionType):  # made anew for each call, from what `Call.key` holds
        return value.__code__
    if isinstance(value, slice):
        return repr(value)
    if isinstance(value, (list, tuple, set)):
        return type(value), *(_describe(item, tensors) for item in value)
    names = getattr(value, "__slots__", None) or getattr(value, "__dict__", ())
    fields = value if isinstance(value, dict) else {name: getattr(value, name) for name in names}
    if not fields and not isinstance(value, dict):
        return repr(value)
    return type(value), *((name, _describe(item, tensors)) for name, item in fields.items())
