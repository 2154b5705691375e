"""diffusers' LTX transformers, as the runner sees them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...parallel.attention.split import SplitAttention
from ...parallel.files import FileRef
from ...parallel.layout import Layout, Mesh
from ...parallel.packet import to_device
from ...parallel.planner import Workload
from ...parallel.weights.manager import WeightManager
from ...workers.worker.context import WorkerContext
from ..adapter import ModelAdapter
from .folder import load_mapped, weights_of
from .inputs import Arguments, activation_bytes, workload
from .lora import apply_loras
from .split import SplitTransformer


class LtxAdapter(ModelAdapter[Arguments, dict[str, Any]]):
    """`source` has the transformer's folder as `part`, and the `dtype` to compute in."""

    def __init__(self, ctx: WorkerContext, source: dict[str, Any]) -> None:
        self._model = load_mapped(ctx.locate(source["part"]))
        self._split = SplitTransformer(self._model)
        self.weights = weights_of(self._model, self._model.transformer_blocks, source["dtype"])

    def workload(self, ctx: WorkerContext, inputs: Arguments) -> Workload:
        return workload(self._model.config, inputs)

    def activation_bytes(self, inputs: Arguments, layout: Layout) -> int:
        return activation_bytes(self._model.config, inputs, layout)

    def run_shard(self, ctx: WorkerContext, inputs: Arguments, mesh: Mesh) -> dict[str, Any]:
        """Shards go straight to the caller, so none crosses the link."""
        batch, tokens, _ = inputs["hidden_states"].shape
        attention = SplitAttention(mesh, tokens, ctx.kernels)
        video, *audio = self._split(to_device(inputs, ctx.device), attention)
        shard = {"samples": mesh.samples(batch), "tokens": attention.own, "video": video}
        return shard | {"audio": audio[0]} if audio and mesh.sequence.rank == 0 else shard

    def set_loras(self, ctx: WorkerContext, loras: Sequence[tuple[FileRef, float]], manager: WeightManager) -> None:
        with manager.editing():
            apply_loras(ctx, self._model, "transformer", loras)
