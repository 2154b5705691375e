"""The preview and the refiner, as the runner sees them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor

from ...parallel.estimate import Workload
from ...parallel.files import FileRef
from ...parallel.layout import Layout, Mesh
from ...parallel.weights.checkpoint import assign_weights, check_tensors, map_shards
from ...parallel.weights.inventory import ModelWeights
from ...workers.worker.context import WorkerContext
from ..adapter import ModelAdapter
from .budget import capacity_of, compute_dtype, preview_footprint, refiner_footprint
from .config import PreviewConfig, RefinerConfig, read_config
from .costs import preview_workload, refiner_workload
from .experts import has_grouped_kernel, is_expert_weight, share_experts, share_experts_by_speed
from .latents import grid_of
from .preview import Preview
from .refiner import Refiner
from .split import Conditioning, Passes, preview_samples, run_preview, run_refiner

_WEIGHTS_PART = 0.75  # of a device, before the size of a call is known


class PreviewSource(TypedDict):
    folder: FileRef
    is_even: bool  # the experts are shared evenly, so that a named layout gives the same bits on every run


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

    def __init__(self, ctx: WorkerContext, source: PreviewSource) -> None:
        folder, dtype = ctx.locate(source["folder"]), compute_dtype(ctx.device)
        self._config, self._device = read_config(folder).preview, ctx.device
        self._shares = share_experts(self._config, ctx.group.size) if source["is_even"] else self._fitting_shares(ctx)
        share = self._shares[ctx.group.rank]
        with torch.device("meta"):
            self.model = Preview(self._config, dtype, share)
        tensors = map_transformer(folder, self._config)
        own = {name: tensor[share.start : share.stop] for name, tensor in tensors.items() if is_expert_weight(name)}
        self.weights = _with_weights(self.model, tensors | own, folder)

    def _fitting_shares(self, ctx: WorkerContext) -> list[range]:
        """By the speeds as they are now. They stay, because a change would have to read experts from the disk."""
        whole = preview_footprint(self._config, 0, Layout(), ctx.device)
        room = _WEIGHTS_PART * capacity_of(ctx) - whole.outside - sum(whole.dense)
        rooms = [max(each, 0.0) / (sum(whole.experts) or 1) for (each,) in ctx.group.share_numbers(room)]
        return share_experts_by_speed(self._config, [*map(ctx.topology.speed, range(ctx.group.size))], rooms)

    def workload(self, ctx: WorkerContext, inputs: PreviewInputs) -> Workload:
        lengths = _branch_lengths(inputs)
        return preview_workload(self._config, max(lengths), len(lengths), self.model.dtype.itemsize)

    def activation_bytes(self, inputs: PreviewInputs, layout: Layout) -> int:
        lengths = _branch_lengths(inputs)
        return preview_footprint(self._config, len(lengths) * max(lengths), layout, self._device).working

    def scratch_bytes(self, ctx: WorkerContext, inputs: PreviewInputs, layout: Layout) -> int:
        """Batched products copy the matrices of a head's popular experts, and pad their rows."""
        config = self._config
        head = 3 * config.experts_per_head * config.expert_head_dim * config.expert_width * self.model.dtype.itemsize
        return 0 if has_grouped_kernel(ctx.device) else 2 * head

    def run_shard(self, ctx: WorkerContext, inputs: PreviewInputs, mesh: Mesh) -> Passes:
        samples = preview_samples(inputs["video"], inputs["audio"], inputs["conditioning"])
        return [run_preview(self.model, samples, inputs["timestep"], ctx.group, mesh, ctx.kernels, self._shares)]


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
