"""A whole model's mapped weights on a device: its blocks by the chosen mode, and the rest replicated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ...parallel.weights.blocks import BlockWeights
from ...parallel.workers.resident import Job


class ModelWeights:
    def __init__(
        self, job: Job, model: torch.nn.Module, blocks: Sequence[torch.nn.Module], mode: str, dtype: torch.dtype
    ) -> None:
        # As from_pretrained does, cast what came from the file and leave computed tables (RoPE's frequencies) alone.
        stored = {id(tensor) for tensor in model.state_dict(keep_vars=True).values() if tensor.is_floating_point()}

        def dtype_of(_name: str, weight: torch.Tensor) -> torch.dtype | None:
            return dtype if id(weight) in stored else None

        members = set(blocks)
        inside = tuple(f"{name}." for name, module in model.named_modules() if module in members)
        self.blocks = BlockWeights(job, blocks, mode, dtype_of=dtype_of)
        self.rest = BlockWeights(
            job, [model], "replicate", dtype_of=dtype_of, skip=lambda name: name.startswith(inside)
        )

    @property
    def resident_bytes(self) -> int:
        return self.blocks.resident_bytes + self.rest.resident_bytes

    @contextmanager
    def running(self, job: Job, working_bytes: int) -> Iterator[None]:
        """Around a forward pass. Other residents leave the device if they must; each block starts with a checkpoint."""
        sizes, mode = self.blocks.block_bytes, self.blocks.mode
        kept = {"replicate": sum(sizes), "shard": sum(sizes) // job.group.size, "stream": 0}[mode]
        visiting = 0 if mode == "replicate" else 2 * max(sizes, default=0)
        job.make_room(kept + sum(self.rest.block_bytes) - self.resident_bytes + visiting + working_bytes)
        self.rest.place(job)
        with self.blocks.running(job):
            yield

    def offload(self) -> None:
        self.blocks.offload()
        self.rest.offload()
