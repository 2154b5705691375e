"""Having each block's weights on the device when it runs, by replicating, sharding or streaming them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..workers.resident import Job
from .pieces import num_bytes
from .shards import Shard
from .streams import Streamer

DtypeOf = Callable[[str, torch.Tensor], torch.dtype | None]


class _Block:
    """A module's weights as they came, and the places where others can be put in their stead."""

    def __init__(self, module: nn.Module, skip: Callable[[str], bool], dtype_of: DtypeOf) -> None:
        self.module = module
        self._slots: list[tuple[dict[str, Any], str]] = []
        self.dtypes: list[torch.dtype | None] = []
        for path, inner in module.named_modules():
            for table in (inner._parameters, inner._buffers):
                for name, weight in table.items():
                    if weight is not None and not skip(whole_name := f"{path}.{name}".lstrip(".")):
                        self._slots.append((table, name))
                        self.dtypes.append(dtype_of(whole_name, weight))
        self.originals = self.read()
        self.num_bytes = sum(map(num_bytes, self.originals, self.dtypes))

    def read(self) -> list[torch.Tensor]:
        return [table[name] for table, name in self._slots]

    def write(self, weights: Sequence[torch.Tensor]) -> None:
        for (table, name), weight in zip(self._slots, weights, strict=True):
            table[name] = weight


class BlockWeights:
    """Serves modules whose weights are views of mapped files. Those views are never changed.

    `mode` is "replicate" (all on the device), "shard" (1/N each, gathered a block ahead) or "stream" (copied from the
    host a block ahead). `dtype_of(name, weight)` gives a weight's dtype on the device, or None for its own;
    `skip(name)` leaves it alone; names are relative to the block. `prepare(block)` may then replace, but not write to,
    weights of a block that has reached the device, as a LoRA does. When streaming, it runs on every visit.
    """

    def __init__(
        self,
        job: Job,
        blocks: Sequence[nn.Module],
        mode: str,
        *,
        dtype_of: DtypeOf = lambda name, weight: None,
        skip: Callable[[str], bool] = lambda name: False,
        prepare: Callable[[nn.Module], None] = lambda block: None,
    ) -> None:
        self.mode, self._group, self._prepare = mode, job.group, prepare
        self._blocks = [_Block(module, skip, dtype_of) for module in blocks]
        self.block_bytes = [block.num_bytes for block in self._blocks]
        self._shards: list[Shard] = []
        self._replicated = 0  # blocks so far
        self._streamer: Streamer | None = None

    @property
    def resident_bytes(self) -> int:
        """What stays on the device between calls."""
        return sum(self.block_bytes[: self._replicated]) + sum(shard.own.numel() for shard in self._shards)

    def place(self, job: Job) -> None:
        """Put on the device what stays there. Needs no other rank, and costs nothing once done."""
        done = self._replicated + len(self._shards)
        for block in self._blocks[done:] if self.mode != "stream" else ():
            try:
                self._install(block, block.originals)
                if self.mode == "shard":
                    self._shards.append(Shard(self._group, block.read()))
                else:
                    self._replicated += 1
            finally:
                if self._blocks.index(block) >= self._replicated:
                    block.write(block.originals)

    def offload(self) -> None:
        for block in self._blocks:
            block.write(block.originals)
        self._shards, self._replicated = [], 0

    @contextmanager
    def running(self, job: Job, in_order: bool = True) -> Iterator[None]:
        """Around a forward pass that calls the blocks. Each block is preceded by a checkpoint.

        With shards, all ranks must call the same blocks; a rank with no other work calls `idle_pass`.
        Parts that are not called `in_order` are fetched only when called, and pass no checkpoint.
        """
        self.place(job)
        visit = _Visit(self, in_order)
        with ExitStack() as hooks:
            for index, block in enumerate(self._blocks):
                hooks.enter_context(block.module.register_forward_pre_hook(partial(visit.enter, job, index)))
                hooks.enter_context(block.module.register_forward_hook(partial(visit.leave, index)))
            try:
                yield
            finally:
                visit.end()

    def idle_pass(self, job: Job) -> None:
        """Give the other ranks this rank's shards for one forward pass."""
        if self.mode == "shard":
            self.place(job)
            visit = _Visit(self)
            for index in range(len(self._blocks)):
                visit.enter(job, index)
                visit.leave(index)

    def _install(self, block: _Block, weights: Sequence[torch.Tensor]) -> None:
        moved = (weight.to(self._group.device) for weight in weights)
        block.write(
            [w if dtype in (None, w.dtype) else w.to(dtype) for w, dtype in zip(moved, block.dtypes, strict=True)]
        )
        self._prepare(block.module)


class _Visit:
    """One pass over the blocks, holding at most two of them."""

    def __init__(self, owner: BlockWeights, in_order: bool = True) -> None:
        self._owner, self._in_order = owner, in_order
        self._coming: dict[int, Callable[[], list[torch.Tensor]]] = {}
        self._present: int | None = None
        most = max((shard.whole_bytes for shard in owner._shards), default=0)
        self._buffers = [torch.empty(most, dtype=torch.uint8, device=owner._group.device) for _ in range(2)]

    def enter(self, job: Job, index: int, *_: object) -> None:
        if self._in_order:
            job.checkpoint()
        owner = self._owner
        if owner.mode == "replicate":
            return
        if index not in self._coming:
            for stale in self._coming.values():  # a block was skipped, and its buffer is about to be used again
                stale()
            self._coming = {index: self._fetch(index)}
        weights = self._coming.pop(index)()
        if self._in_order and index + 1 < len(owner._blocks):
            self._coming[index + 1] = self._fetch(index + 1)
        self._present = index
        if owner.mode == "shard":
            owner._blocks[index].write(weights)
        else:
            owner._install(owner._blocks[index], weights)

    def leave(self, index: int, *_: object) -> None:
        if self._present == index:
            self.end()

    def end(self) -> None:
        if self._present is not None:
            block, self._present = self._owner._blocks[self._present], None
            block.write(block.originals)

    def _fetch(self, index: int) -> Callable[[], list[torch.Tensor]]:
        owner = self._owner
        if owner.mode == "shard":
            return owner._shards[index].gather(self._buffers[index % 2])
        owner._streamer = owner._streamer or Streamer(owner._group.device)
        return owner._streamer.fetch(owner._blocks[index].originals)
