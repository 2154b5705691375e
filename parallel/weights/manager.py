"""One model's weights on one rank: keeping what fits on the device, and fetching the rest a block ahead."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import groupby

import torch

from .. import memory
from ..group import Group
from ..hooks import before_each, hooked
from .budget import Budget
from .inventory import ModelWeights, Weight, WeightEdit, offload_order, scan
from .shards import Shard
from .streams import Streamer


class WeightManager:
    """Each weight of a block is kept on the device, sharded over the ranks, or offloaded to the host.

    Only `shard` and the changes to the model must happen alike on all ranks. What else a rank keeps is its own affair,
    so one rank can give up memory without a word to the others.
    """

    def __init__(self, group: Group, model: ModelWeights) -> None:
        self._group, self._model = group, model
        self._streamer = Streamer(group.device)
        self._shards: list[list[Shard]] = [[] for _ in model.blocks]
        self._weights: list[Weight] = []
        # How many of `_unsharded` are on the host; None until `place` has put everything else on the device.
        self._num_offloaded: int | None = None
        self._scan()

    @property
    def held_bytes(self) -> int:
        """What is on the device between calls."""
        return self._kept_bytes + sum(shard.held_bytes for block in self._shards for shard in block)

    @property
    def sharded_bytes(self) -> int:
        return sum(shard.whole_bytes for block in self._shards for shard in block)

    @property
    def offloaded(self) -> list[Weight]:
        """The weights that each pass fetches from the host, as of the last `place`."""
        return [weight for _, weight in self._unsharded[: self._num_offloaded or 0]]

    def budget(self, room: int) -> Budget:
        """This rank's figures for `plan_weights`, given `room` bytes of the device for this model."""
        return self._sizes._replace(free=room)

    def shard(self, num_bytes: int) -> None:
        """Shard up to so many bytes of the blocks, and no others. Nothing moves before `place`."""
        if not num_bytes and not any(self._shards):
            return
        wanted: list[list[Weight]] = [[] for _ in self._shards]
        for index, weight in self._order if num_bytes else ():
            if weight.device_bytes <= num_bytes and not self._model.is_private(weight.name):
                wanted[index].append(weight)
                num_bytes -= weight.device_bytes
        for shards, weights in zip(self._shards, wanted, strict=True):
            staying = [shard for shard in shards if set(shard.weights) <= set(weights)]
            covered = {weight for shard in staying for weight in shard.weights}
            # Weights that were added to the model, as a LoRA's are, get shards of their own: they may soon go again.
            fresh = sorted((weight for weight in weights if weight not in covered), key=_generation)
            staying += [Shard(self._group.for_weights(), list(some)) for _, some in groupby(fresh, _generation)]
            if staying != shards:
                shards[:] = staying
                self._forget_plan()

    def place(self, room: int, keep_blocks: bool = True) -> None:
        """Fill `room` bytes of the device, counting what is held there and what a pass fetches. Needs no other rank."""
        needs = self._needs
        fewest = next((count for count, need in enumerate(needs) if need <= room), len(needs) - 1)
        # Where the device is the host, fetching is free, and copies would only crowd the mapped files out of memory.
        if not keep_blocks or (fewest and memory.reads_host_memory(self._group.device)):
            fewest = len(needs) - 1
        if fewest or needs[0] + self._on_demand_bytes > room:
            self._drop(self._on_demand_weights)
        if fewest == self._num_offloaded:
            return
        self._num_offloaded = None  # should a load fail
        self._drop([weight for _, weight in self._unsharded[:fewest]])
        self._fill_shards()
        self._keep([*self._outside, *(weight for _, weight in self._unsharded[fewest:])])
        self._num_offloaded = fewest

    def evict(self, num_bytes: int | None = None) -> None:
        """Give up at least so many bytes of the device, or all. Nothing is copied, as the files hold every weight."""
        target = -math.inf if num_bytes is None else self.held_bytes - num_bytes
        self._num_offloaded = None
        in_shards = self.held_bytes - self._kept_bytes
        for weight in [*self._on_demand_weights, *(weight for _, weight in self._order)]:
            if self._kept_bytes + in_shards > target:
                self._drop([weight])
        for shard in (shard for block in self._shards for shard in block):
            if self.held_bytes > target:
                shard.own = None
        if self.held_bytes > target:
            self._drop(self._outside)

    def set_edits(self, edits: Mapping[str, WeightEdit]) -> None:
        """Use these edits, by weight name, and no others. Only weights whose edit changes are loaded again."""
        changed = {weight for weight in self._weights if edits.get(weight.name) != weight.edit}
        sizes = [weight.device_bytes for weight in self._weights]
        self._drop(list(changed))
        for weight in self._weights:
            weight.set_edit(edits.get(weight.name))
        for shard in (shard for block in self._shards for shard in block):
            shard.stale |= changed.intersection(shard.weights)
        self._forget_plan()
        if sizes != [weight.device_bytes for weight in self._weights]:
            with self.editing():
                self.shard(0)

    @contextmanager
    def editing(self) -> Iterator[None]:
        """For adding weights to the model, or removing some. It holds its stored tensors meanwhile."""
        for weight in self._weights:
            weight.install(weight.stored)
        try:
            yield
        finally:
            self._scan()

    @contextmanager
    def running(self, check_cancelled: Callable[[], None]) -> Iterator[None]:
        """After `place`, around forward passes. `check_cancelled` is called before each block.

        With shards, all ranks must call the same blocks; a rank with no other work calls `idle_pass`.
        """
        with self.serving_on_demand(), ExitStack() as stack:
            blocks = self._model.blocks
            if self._num_offloaded or any(self._shards):
                fetcher = self._fetcher(check_cancelled, self._num_offloaded or 0)
                stack.callback(fetcher.close)
                entering = [partial(fetcher.enter, index) for index in range(len(blocks))]
                stack.enter_context(hooked([block._forward_pre_hooks for block in blocks], entering))
                stack.enter_context(hooked([block._forward_hooks for block in blocks], [fetcher.leave] * len(blocks)))
            else:
                stack.enter_context(before_each(blocks, check_cancelled))
            yield

    def idle_pass(self, check_cancelled: Callable[[], None]) -> None:
        """Give the other ranks this rank's shards for one forward pass."""
        if not self.sharded_bytes:
            return
        self._fill_shards()
        fetcher = self._fetcher(check_cancelled, 0)
        try:
            for index in range(len(self._shards)):
                fetcher.enter(index)
                fetcher.leave()
        finally:
            fetcher.close()

    @contextmanager
    def serving_on_demand(self, room: int = 0) -> Iterator[None]:
        """Around calls of the on-demand modules. They stay afterwards if the whole model fits in `room` with them."""
        stay = self._needs[0] + self._on_demand_bytes <= room

        def enter(weights: list[Weight], *_: object) -> None:
            if stay:
                self._keep(weights)
            for weight in weights:
                if weight.kept is None:
                    weight.install(self._load(weight))

        def leave(weights: list[Weight], *_: object) -> None:
            for weight in weights:
                weight.restore()

        with ExitStack() as stack:
            for module in self._model.on_demand:
                weights = self._by_unit[module]
                stack.enter_context(module.register_forward_pre_hook(partial(enter, weights)))
                stack.enter_context(module.register_forward_hook(partial(leave, weights), always_call=True))
            yield

    def _scan(self) -> None:
        model = self._model
        self._weights = scan(model, self._weights)
        self._by_unit: dict[torch.nn.Module, list[Weight]] = {
            unit: [] for unit in (model.model, *model.blocks, *model.on_demand)
        }
        for weight in self._weights:
            self._by_unit[weight.unit].append(weight)
            weight.restore()
        self._outside = self._by_unit[model.model]
        self._on_demand_weights = [weight for module in model.on_demand for weight in self._by_unit[module]]
        self._on_demand_bytes = _device_bytes(self._on_demand_weights)
        self._order = offload_order([self._by_unit[block] for block in model.blocks])
        self._kept_bytes = _device_bytes([weight for weight in self._weights if weight.kept is not None])
        present = set(self._weights)
        for shards in self._shards:
            shards[:] = [shard for shard in shards if present.issuperset(shard.weights)]
        self._forget_plan()

    def _forget_plan(self) -> None:
        self._num_offloaded = None
        for name in ("_unsharded", "_needs", "_sizes"):
            vars(self).pop(name, None)

    @cached_property
    def _unsharded(self) -> list[tuple[int, Weight]]:
        sharded = {weight for block in self._shards for shard in block for weight in shard.weights}
        return [(index, weight) for index, weight in self._order if weight not in sharded]

    @cached_property
    def _needs(self) -> list[int]:
        """The device memory of a pass, for each number of `_unsharded` that is offloaded."""
        gathered = max((sum(shard.whole_bytes for shard in block) for block in self._shards), default=0)
        fixed = _device_bytes(self._outside) + self.sharded_bytes // self._group.size + 2 * gathered
        return [fixed + need for need in _block_needs(self._unsharded, len(self._shards))]

    @cached_property
    def _sizes(self) -> Budget:
        outside, needs = _device_bytes(self._outside), _block_needs(self._order, len(self._shards))
        weights = [weight for _, weight in self._order]
        return Budget(
            free=0,
            whole=outside + needs[0],
            least=outside + min(needs),
            blocks=needs[0],
            uploads=sum(weight.upload_bytes for weight in weights),
            shardable=_device_bytes([weight for weight in weights if not self._model.is_private(weight.name)]),
            num_blocks=len(self._shards),
        )

    def _fetcher(self, check_cancelled: Callable[[], None], num_offloaded: int) -> _Fetcher:
        offloaded: list[list[Weight]] = [[] for _ in self._shards]
        for index, weight in self._unsharded[:num_offloaded]:
            offloaded[index].append(weight)
        return _Fetcher(self._group, self._streamer, self._shards, offloaded, check_cancelled)

    def _fill_shards(self) -> None:
        for shard in (shard for block in self._shards for shard in block):
            shard.fill(lambda weight: self._load(weight) if weight.kept is None else weight.kept)
            self._drop(shard.weights)

    def _load(self, weight: Weight) -> torch.Tensor:
        self._group.traffic.uploaded_bytes += weight.upload_bytes
        return weight.ready(self._streamer.upload(weight.stored))

    def _keep(self, weights: Sequence[Weight]) -> None:
        for weight in weights:
            if weight.kept is None:
                weight.keep(self._load(weight))
                self._kept_bytes += weight.device_bytes

    def _drop(self, weights: Sequence[Weight]) -> None:
        for weight in weights:
            if weight.kept is not None:
                weight.keep(None)
                self._kept_bytes -= weight.device_bytes


class _Fetcher:
    """Brings each block what it lacks, while the block before it runs. So at most two blocks are in transit."""

    def __init__(
        self,
        group: Group,
        streamer: Streamer,
        shards: list[list[Shard]],
        offloaded: list[list[Weight]],
        check_cancelled: Callable[[], None],
    ) -> None:
        self._traffic, self._streamer, self._check_cancelled = group.traffic, streamer, check_cancelled
        self._shards, self._offloaded = shards, offloaded
        most = max((sum(shard.whole_bytes for shard in block) for block in shards), default=0)
        self._buffers = [torch.empty(most, dtype=torch.uint8, device=group.device) for _ in range(2)]
        self._present: int | None = None
        self._coming: int | None = None
        self._uploading: Callable[[], list[torch.Tensor]] = list
        self._gathering: list[Callable[[], None]] = []

    def enter(self, index: int, *_: object) -> None:
        self._check_cancelled()
        if self._coming != index:  # the first block, or one after a block that was skipped
            self._arrive()
            self.leave()
            self._start(index)
        self._arrive()
        if index + 1 < len(self._shards):
            self._start(index + 1)

    def leave(self, *_: object) -> None:
        index, self._present = self._present, None
        if index is not None:
            for weights in (self._offloaded[index], *(shard.weights for shard in self._shards[index])):
                for weight in weights:
                    weight.restore()

    def close(self) -> None:
        """Gathers that are under way are left to the worker, which finishes them once it has reported."""
        self.leave()
        uploading, self._uploading, self._gathering = self._uploading, list, []
        uploading()  # the copying thread must not outlive its targets

    def _start(self, index: int) -> None:
        self._coming, offset = index, 0
        for shard in self._shards[index]:
            self._gathering.append(shard.gather(self._buffers[index % 2][offset:]))
            offset += shard.whole_bytes
        self._traffic.uploaded_bytes += sum(weight.upload_bytes for weight in self._offloaded[index])
        self._uploading = self._streamer.start_upload([weight.stored for weight in self._offloaded[index]])

    def _arrive(self) -> None:
        self._present, self._coming = self._coming, None
        if self._present is None:
            return
        uploading, self._uploading = self._uploading, list
        uploaded = uploading()
        for weight in reversed(self._offloaded[self._present]):
            weight.install(weight.ready(uploaded.pop()))
        while self._gathering:
            self._gathering.pop(0)()


def _block_needs(order: Sequence[tuple[int, Weight]], num_blocks: int) -> list[int]:
    """The device memory that the weights of `order` take during a pass, for each number of them that is offloaded."""
    kept = _device_bytes([weight for _, weight in order])
    fetched = [0] * (num_blocks + 1)  # by block; the last entry is the neighbour of both ends, and stays 0
    in_transit = scratch = 0
    needs = [kept]
    for index, weight in order:
        kept -= weight.device_bytes
        fetched[index] += weight.transit_bytes
        in_transit = max(in_transit, fetched[index] + max(fetched[index - 1], fetched[index + 1]))
        scratch = max(scratch, weight.scratch_bytes)
        needs.append(kept + in_transit + scratch)
    return needs


def _device_bytes(weights: Sequence[Weight]) -> int:
    return sum(weight.device_bytes for weight in weights)


def _generation(weight: Weight) -> int:
    return weight.generation
