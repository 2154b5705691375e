"""The preview and the refiner, as the runner sees them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor

from ...parallel.files import FileRef
from ...parallel.layout import Layout, Mesh
from ...parallel.planner import Workload
from ...parallel.weights.checkpoint import assign_weights, check_tensors, map_shards
from ...parallel.weights.inventory import ModelWeights
from ...workers.worker.context import WorkerContext
from ..adapter import ModelAdapter
from .budget import compute_dtype, preview_footprint, refiner_footprint
from .config import PreviewConfig, RefinerConfig, read_config
from .costs import preview_workload, refiner_workload
from .experts import is_expert_weight, require_grouped_products, share_experts
from .latents import grid_of
from .preview import Preview
from .refiner import Refiner
from .split import Conditioning, Passes, preview_samples, run_preview, run_refiner


class PreviewInputs(TypedDict):
    video: Tensor  # [48, T, H, W]
    audio: Tensor  # [L, 64]
    conditioning: Conditioning
    timestep: int


class RefinerInputs(TypedDict):
    video: Tensor
    audio: Tensor
    texts: Sequence[Tensor]  # one for each guidance branch


class PreviewAdapter(ModelAdapter[PreviewInputs, Passes]):
    """Only this rank's rows of the expert tensors are ever touched, so only they are read from the disk."""

    def __init__(self, ctx: WorkerContext, source: FileRef) -> None:
        folder, dtype = ctx.locate(source), compute_dtype(ctx.device)
        require_grouped_products(ctx.device, dtype)
        self._config, self._device = read_config(folder).preview, ctx.device
        share = share_experts(self._config, ctx.group.size)[ctx.group.rank]
        with torch.device("meta"):
            self.model = Preview(self._config, dtype, share)
        tensors = map_transformer(folder, self._config)
        own = {name: tensor[share.start : share.stop] for name, tensor in tensors.items() if is_expert_weight(name)}
        self.weights = _with_weights(self.model, tensors | own, folder)

    def workload(self, ctx: WorkerContext, inputs: PreviewInputs) -> Workload:
        lengths = _branch_lengths(inputs)
        return preview_workload(self._config, max(lengths), len(lengths), self.model.dtype.itemsize)

    def activation_bytes(self, inputs: PreviewInputs, layout: Layout) -> int:
        lengths = _branch_lengths(inputs)
        return preview_footprint(self._config, len(lengths) * max(lengths), layout, self._device).working

    def run_shard(self, ctx: WorkerContext, inputs: PreviewInputs, mesh: Mesh) -> Passes:
        samples = preview_samples(inputs["video"], inputs["audio"], inputs["conditioning"])
        return [run_preview(self.model, samples, inputs["timestep"], ctx.group, mesh, ctx.kernels)]


class RefinerAdapter(ModelAdapter[RefinerInputs, Passes]):
    def __init__(self, ctx: WorkerContext, source: FileRef) -> None:
        folder = ctx.locate(source)
        self._config, self._device = read_config(folder).refiner, ctx.device
        with torch.device("meta"):
            self.model = Refiner(self._config, compute_dtype(ctx.device))
        self.weights = _with_weights(self.model, map_transformer(folder, self._config), folder)

    def workload(self, ctx: WorkerContext, inputs: RefinerInputs) -> Workload:
        grid, element_size = grid_of(inputs["video"]), compute_dtype(ctx.device).itemsize
        return refiner_workload(self._config, grid, _other_tokens(inputs), len(inputs["texts"]), element_size)

    def activation_bytes(self, inputs: RefinerInputs, layout: Layout) -> int:
        return refiner_footprint(
            self._config, grid_of(inputs["video"]), _other_tokens(inputs), layout, self._device
        ).working

    def num_passes(self, inputs: RefinerInputs, layout: Layout) -> int:
        return math.ceil(len(inputs["texts"]) / layout.batch)

    def run_shard(self, ctx: WorkerContext, inputs: RefinerInputs, mesh: Mesh) -> Passes:
        return run_refiner(self.model, inputs["video"], inputs["audio"], inputs["texts"], mesh, ctx.kernels)


def map_transformer(folder: Path, config: PreviewConfig | RefinerConfig) -> dict[str, Tensor]:
    """The tensors of the preview or the refiner in the checkpoint `folder`, checked against the whole model."""
    is_preview = isinstance(config, PreviewConfig)
    part = folder / ("preview" if is_preview else "refiner")
    with torch.device("meta"):
        whole = Preview(config) if isinstance(config, PreviewConfig) else Refiner(config)
    expected, stored = whole.state_dict(), map_shards(part, "model")
    check_tensors(part, expected, stored)
    return {name: stored[name] for name in expected}


def _with_weights(model: Preview | Refiner, tensors: dict[str, Tensor], folder: Path) -> ModelWeights:
    dtypes = {name: weight.dtype for name, weight in model.named_parameters()}
    assign_weights(model, tensors, folder)
    return ModelWeights(model, model.layers, dtype_of=lambda name, _: dtypes.get(name), is_private=is_expert_weight)


def _branch_lengths(inputs: PreviewInputs) -> list[int]:
    samples = preview_samples(inputs["video"], inputs["audio"], inputs["conditioning"])
    return [sum(map(len, spans)) for spans in samples]


def _other_tokens(inputs: RefinerInputs) -> int:
    """All but the video's cells, in the longest guidance branch."""
    return len(inputs["audio"]) + max(map(len, inputs["texts"]))
