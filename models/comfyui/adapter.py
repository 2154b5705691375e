"""The adapter for every model of ComfyUI's. What is particular to one is a `ComfyModel`, in a file of this folder."""

from __future__ import annotations

import importlib
import pkgutil
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypedDict

from comfy.ldm.modules.attention import attention_pytorch
from torch import nn

from ...parallel.attention.chooser import Kernels
from ...parallel.layout import Layout, Mesh
from ...parallel.packet import to_device
from ...parallel.planner import Workload
from ...parallel.weights.inventory import ModelWeights
from ...parallel.weights.manager import WeightManager
from ...workers.worker.context import WorkerContext
from ..adapter import ModelAdapter, Shard
from .host import interface_changed
from .kernels import ComfyKernel, linear_scratch_bytes
from .loaders import Origin, load, mapping_model
from .loras import SentLoras, on_worker

Arguments = dict[str, Any]  # of a network's `_forward`, by name

_checked_classes: set[type] = set()


class ComfyModel(ABC, Generic[Shard]):
    """How to split one family of ComfyUI's networks. The caller and each worker wrap their own copy of the network."""

    networks: ClassVar[tuple[type, ...]]
    blocks: list[nn.Module]
    on_demand: list[nn.Module]  # what runs once per prompt, and not at every step
    widest_layer: nn.Module

    def __init__(self, network: Any) -> None:
        self.network = network

    @staticmethod
    def of(network: Any) -> ComfyModel[Any] | None:
        """The wrapper for `network`, or None if no file here serves its class."""
        for module in pkgutil.iter_modules(importlib.import_module(__package__).__path__):
            importlib.import_module(f".{module.name}", __package__)
        return next((kind(network) for kind in ComfyModel.__subclasses__() if type(network) in kind.networks), None)  # type: ignore[abstract]

    def for_sending(self, arguments: Arguments) -> Arguments:
        """The same call without what would only slow it down."""
        return arguments

    @abstractmethod
    def workload(self, arguments: Arguments) -> Workload: ...

    @abstractmethod
    def activation_bytes(self, arguments: Arguments, layout: Layout) -> int: ...

    @abstractmethod
    def run_shard(self, arguments: Arguments, mesh: Mesh, kernels: Kernels) -> Shard:
        """This rank's part of the output of `_forward`. The network's outer `forward` has run in the caller."""

    @abstractmethod
    def merge(self, shards: list[Shard], arguments: Arguments) -> Any:
        """What `_forward` returns, on the device of its input."""

    @abstractmethod
    def tiny(self, num_ranks: int) -> tuple[nn.Module, Arguments]:
        """A tiny random network of the same class, and a call that uses most of it."""

    @abstractmethod
    def error(self, shard: Shard, output: Any) -> float:
        """The largest difference between a shard and that part of the whole output."""


class ComfyInputs(TypedDict):
    arguments: Arguments
    backend: str | None  # the attention function that a node chose by name


class ComfyAdapter(ModelAdapter[ComfyInputs, Any]):
    def __init__(self, ctx: WorkerContext, origin: Origin) -> None:
        with mapping_model() as dtypes:
            self._patcher = load(ctx, origin)
        network = self._patcher.model.diffusion_model
        model = ComfyModel.of(network)
        assert model is not None, "the caller sends only what it knows how to split"
        self.model = model
        self.weights = ModelWeights(network, model.blocks, model.on_demand, lambda name, _: dtypes.get(name))
        self._kernels: dict[tuple[str, str | None], Kernels] = {}

    def workload(self, ctx: WorkerContext, inputs: ComfyInputs) -> Workload:
        slowdown = ComfyKernel(inputs["backend"]).lead if ctx.kernels.override == "auto" else 1.0
        return replace(self.model.workload(inputs["arguments"]), lse_slowdown=slowdown)

    def activation_bytes(self, inputs: ComfyInputs, layout: Layout) -> int:
        return self.model.activation_bytes(inputs["arguments"], layout)

    def scratch_bytes(self, ctx: WorkerContext, inputs: ComfyInputs, layout: Layout) -> int:
        work = self.model.workload(inputs["arguments"])
        return linear_scratch_bytes(self.model.widest_layer, work.own_tokens(layout), work.element_size, ctx.device)

    def run_shard(self, ctx: WorkerContext, inputs: ComfyInputs, mesh: Mesh) -> Any:
        arguments, backend = inputs["arguments"], inputs["backend"]
        kernel, key = ComfyKernel(backend), (ctx.kernels.override, backend)
        if key not in self._kernels:
            self._kernels[key] = ctx.kernels.preferring(kernel)
        if backend:
            _use_attention(arguments, kernel.function)
        if mesh.layout.workers == 1 and ctx.kernels.override == "auto":
            ctx.kernels.report(f"{kernel.name} (as without the launcher)")
        return self.model.run_shard(arguments, mesh, self._kernels[key])

    def set_loras(self, ctx: WorkerContext, loras: SentLoras, manager: WeightManager) -> None:
        manager.set_patches(on_worker(loras, self._patcher, ctx.device))

    def check_split(self, ctx: WorkerContext) -> None:
        """Split a tiny network of the same class, once per process, and compare with its unsplit result.

        An update of ComfyUI can change what a block does without changing any signature. This turns that into an error.
        """
        kind, size = type(self.model.network), ctx.group.size
        if size == 1 or kind in _checked_classes:
            return
        try:
            network, arguments = self.model.tiny(size)
            tiny = type(self.model)(network.to(ctx.device))
            _use_attention(arguments, attention_pytorch)
            whole = tiny.network._forward(**to_device(arguments, ctx.device))
            meshes = [Mesh.of(ctx.group, layout) for layout in (Layout(ulysses=size), Layout(ring=size, relay=True))]
            errors = [tiny.error(tiny.run_shard(arguments, mesh, Kernels("torch")), whole) for mesh in meshes if mesh]
        except (TypeError, AttributeError, KeyError, IndexError) as failure:
            raise interface_changed(f"{type(failure).__name__}: {failure}") from failure
        worst = max(number for (number,) in ctx.group.share_numbers(max(errors)))
        if worst > (2e-2 if ctx.device.type == "cuda" else 1e-3):  # TF32 may be on
            raise interface_changed(f"a split {kind.__name__} differs from the whole one by {worst:.2g}")
        _checked_classes.add(kind)


def _use_attention(arguments: Arguments, function: Any) -> None:
    arguments["transformer_options"]["optimized_attention_override"] = lambda _, *args, **more: function(*args, **more)
