"""What a transformer must tell us to be split. `runner.TransformerRunner` does the rest, once for all models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..parallel.estimate import Workload
from ..parallel.layout import Layout, Mesh
from ..parallel.weights.inventory import ModelWeights
from ..parallel.weights.manager import WeightManager
from ..workers.worker.context import WorkerContext

Inputs = TypeVar("Inputs")  # of one call: tensors and plain data, on the CPU
Shard = TypeVar("Shard")  # one rank's part of the output: tensors and plain data


class ModelAdapter(ABC, Generic[Inputs, Shard]):
    """One model on one worker. Every rank builds its own from the same source, and gets the same inputs."""

    weights: ModelWeights  # the modules, and which of them are the blocks

    @abstractmethod
    def __init__(self, ctx: WorkerContext, source: Any) -> None:
        """Build the model, with its weights mapped from its files. Nothing goes to the device yet."""

    @abstractmethod
    def workload(self, ctx: WorkerContext, inputs: Inputs) -> Workload:
        """The size of a call, from which the planner chooses its layout."""

    @abstractmethod
    def activation_bytes(self, inputs: Inputs, layout: Layout) -> int:
        """The most device memory that a call takes on one rank, beside the weights."""

    @abstractmethod
    def run_shard(self, ctx: WorkerContext, inputs: Inputs, mesh: Mesh) -> Shard:
        """Compute this rank's part of the output. Each block's weights are on the device while it is called."""

    def scratch_bytes(self, ctx: WorkerContext, inputs: Inputs, layout: Layout) -> int:
        """What this rank's kernels need beyond `activation_bytes`. Unlike that, it may differ between ranks."""
        return 0

    def num_passes(self, inputs: Inputs, layout: Layout) -> int:
        """How often `run_shard` goes through the blocks."""
        return 1

    def set_loras(self, ctx: WorkerContext, loras: Any, manager: WeightManager) -> None:
        """Change from the present LoRAs to these. Called on all ranks, and only when they differ from the last."""
        raise ValueError("This model takes no LoRAs.")

    def drop_caches(self) -> None:
        """Let go of what earlier calls have left for later ones. Weights have changed, or the memory is needed."""

    def drop_device_caches(self) -> None:
        """Of those, let go of what lies on the device, where weights would otherwise have to make way."""

    def first_use_check(self, ctx: WorkerContext, inputs: Inputs) -> Callable[[], None] | None:
        """A check that must pass before this call is split, if any is due. All ranks run it, with weights in place."""
        return None

    def check_split(self, ctx: WorkerContext) -> None:
        """Raise unless splitting gives the unsplit result. Called on all ranks, before the first call."""
