"""The runner for ComfyUI's models. ComfyUI can be imported only once the first one has been told where it is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import torch

from ...models.runner import TransformerRunner
from ...workers.worker.context import WorkerContext, on_first_rank
from ..shared import installation
from ..shared.ambient import Ambient, ambient_applied

if TYPE_CHECKING:
    from .reference import Reference


class Describing:
    """For a runner of one of ComfyUI's models, which the caller compares with its own copy."""

    reference: Reference

    @on_first_rank
    def describe(self, ctx: WorkerContext, what: str, arguments: list[object]) -> object:
        """`what` is one of the methods of a `Reference`."""
        return getattr(self.reference, what)(*arguments)


class ComfyRunner(Describing, TransformerRunner):
    def __init__(self, ctx: WorkerContext, source: dict[str, Any]) -> None:
        super().__init__(ctx, source)
        self.reference = cast(Any, self.adapter).reference
        self._graphs, weights = cast(Any, self.adapter).graphs, self.weights
        self._graphs.is_resident = lambda: not (weights.offloaded or weights.sharded_bytes)

    @classmethod
    def import_libraries(cls, ctx: WorkerContext, source: dict[str, Any]) -> None:
        installation.enter(ctx, source["source"]["comfyui"])
        super().import_libraries(ctx, source)

    @property
    def held_bytes(self) -> int:
        return super().held_bytes + self._graphs.held_bytes

    def offload(self, num_bytes: int | None = None) -> None:
        """Graphs go first. They outlive a prompt, as the next one is often of the same size."""
        freed = self._graphs.held_bytes
        self._graphs.clear()
        super().offload(None if num_bytes is None else max(num_bytes - freed, 0))

    def read_text(
        self,
        ctx: WorkerContext,
        context: torch.Tensor,
        options: dict[str, Any],
        settings: Ambient,
        working_bytes: int,
        loras: Any,
        lora_version: Any,
        dequantiser: Any = None,
    ) -> torch.Tensor | None:
        """The text connectors' output, from rank 0. They are a small share of a run, so they are not split."""
        from .gguf_layers import use_dequantiser

        use_dequantiser(dequantiser)
        self.use_loras(ctx, loras, lora_version)
        ctx.idle = ctx.group.rank > 0
        if ctx.idle:
            return None
        ctx.make_room(working_bytes)
        may_stay = ctx.weights in ("auto", "replicate")
        network: Any = self.adapter.weights.model
        room = ctx.room(self.held_bytes) - working_bytes if may_stay else 0
        with self.weights.serving_on_demand(room), ambient_applied(settings, ctx.device):
            return network.preprocess_text_embeds(context.to(ctx.device), **options)
