"""What every decoder on a worker does with its weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ...parallel import memory
from ...parallel.weights.inventory import ModelWeights
from ...parallel.weights.manager import WeightManager
from ...workers.worker.context import ModelRunner, WorkerContext


class DecoderRunner(ModelRunner):
    """Holds `decoder`, whose weights should be mapped from a file or a message: then offloading copies nothing."""

    def hold(self, ctx: WorkerContext, decoder: nn.Module, dtype: torch.dtype) -> None:
        self.decoder: Any = decoder.eval().requires_grad_(False)
        weights = ModelWeights(decoder, dtype_of=lambda _, stored: dtype if stored.is_floating_point() else None)
        self.weights = WeightManager(ctx.group, weights)

    @property
    def held_bytes(self) -> int:
        return self.weights.held_bytes

    @property
    def missing_bytes(self) -> int:
        return self.weights.budget(0).whole - self.held_bytes

    def offload(self, num_bytes: int | None = None) -> None:
        self.weights.evict(num_bytes)

    def rest(self, ctx: WorkerContext) -> int:
        """Hand unused memory back, and say how many bytes this worker still holds."""
        memory.give_back(ctx.device)
        return memory.used_bytes(ctx.device)

    def arrive(self, ctx: WorkerContext, working_bytes: int) -> None:
        """Bring the weights to the device, with room to work. Needs no other rank."""
        ctx.make_room(self.missing_bytes + working_bytes)
        self.weights.place(ctx.room(self.held_bytes))
