"""The runner for ComfyUI's models. ComfyUI can be imported only once the first one has been told where it is."""

from __future__ import annotations

from typing import Any

import torch

from ...models.runner import TransformerRunner
from ...workers.worker.context import WorkerContext
from ..shared import installation


class ComfyRunner(TransformerRunner):
    @classmethod
    def import_libraries(cls, ctx: WorkerContext, source: dict[str, Any]) -> None:
        installation.enter(ctx, source["source"]["comfyui"])
        super().import_libraries(ctx, source)

    def read_text(
        self,
        ctx: WorkerContext,
        context: torch.Tensor,
        options: dict[str, Any],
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
        with self.weights.serving_on_demand(ctx.room(self.held_bytes) - working_bytes if may_stay else 0):
            return network.preprocess_text_embeds(context.to(ctx.device), **options)
