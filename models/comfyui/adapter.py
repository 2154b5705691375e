"""ComfyUI's LTX models, as the runner sees them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import nn

from ...parallel.attention.chooser import Kernels
from ...parallel.layout import Layout, Mesh
from ...parallel.planner import Workload
from ...parallel.weights.inventory import ModelWeights
from ...parallel.weights.manager import WeightManager
from ...workers.worker.context import WorkerContext
from ..adapter import ModelAdapter
from . import loaders, ltx_forward
from .kernels import ComfyKernel, linear_scratch_bytes
from .loras import on_worker
from .mapping import mapping_model
from .selfcheck import check_split


class LtxAdapter(ModelAdapter[dict[str, Any], dict[str, Any]]):
    """A call's inputs are the `arguments` of the network's `_forward`, and the `backend` that a node chose, if any."""

    def __init__(self, ctx: WorkerContext, origin: dict[str, Any]) -> None:
        with mapping_model() as dtypes:
            self._patcher = loaders.reload(ctx, origin)
        network = self._network = self._patcher.model.diffusion_model
        self.weights = ModelWeights(
            network, list(network.transformer_blocks), _text_modules(network), lambda name, _: dtypes.get(name)
        )
        self._kernels: dict[tuple[str, str | None], Kernels] = {}

    def workload(self, ctx: WorkerContext, inputs: dict[str, Any]) -> Workload:
        slowdown = ComfyKernel(inputs["backend"]).lead if ctx.kernels.override == "auto" else 1.0
        return replace(ltx_forward.workload(self._network, inputs["arguments"]), lse_slowdown=slowdown)

    def activation_bytes(self, inputs: dict[str, Any], layout: Layout) -> int:
        return ltx_forward.activation_bytes(self._network, inputs["arguments"], layout)

    def scratch_bytes(self, ctx: WorkerContext, inputs: dict[str, Any], layout: Layout) -> int:
        work = ltx_forward.workload(self._network, inputs["arguments"])
        widest = self._network.transformer_blocks[0].ff.net[-1]
        return linear_scratch_bytes(widest, work.own_tokens(layout), work.element_size, ctx.device)

    def run_shard(self, ctx: WorkerContext, inputs: dict[str, Any], mesh: Mesh) -> dict[str, Any]:
        arguments, backend = inputs["arguments"], inputs["backend"]
        kernel, key = ComfyKernel(backend), (ctx.kernels.override, backend)
        if key not in self._kernels:
            self._kernels[key] = ctx.kernels.preferring(kernel)
        if backend:
            options = arguments["transformer_options"]
            options["optimized_attention_override"] = lambda _, *args, **kwargs: kernel.function(*args, **kwargs)
        if mesh.layout.workers == 1 and ctx.kernels.override == "auto":
            ctx.kernels.report(f"{kernel.name} (as without the launcher)")
        return ltx_forward.run_part(self._network, arguments, mesh, self._kernels[key])

    def set_loras(self, ctx: WorkerContext, loras: dict[str, Any], manager: WeightManager) -> None:
        manager.set_patches(on_worker(loras, self._patcher, ctx.device))
        for module in self._network.modules():
            for flag in ("comfy_cast_weights", "comfy_force_cast_weights"):
                vars(module).pop(flag, None)
                if loras["force_cast"] and hasattr(module, "comfy_cast_weights"):
                    setattr(module, flag, True)

    def check_split(self, ctx: WorkerContext) -> None:
        check_split(ctx, self._network)


def _text_modules(network: Any) -> list[nn.Module]:
    """What runs once per prompt and not at every step: 4 GB at full size."""
    modules = []
    for prefix, modality in (("", "video"), ("audio_", "audio")):
        connector = getattr(network, f"{modality}_embeddings_connector", None)
        projection = getattr(network, f"{prefix}caption_projection", None)
        if connector is not None:
            modules += [connector, *connector.transformer_1d_blocks]
        if network.caption_proj_before_connector and isinstance(projection, nn.Module):
            modules.append(projection)
    return modules
