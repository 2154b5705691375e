"""What is particular to one family of ComfyUI's models. Each family is a `ComfyModel`, in a file of this folder."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Generic

from torch import nn

from ..models.adapter import Shard
from ..parallel.attention.chooser import Kernels
from ..parallel.estimate import Workload
from ..parallel.layout import Layout, Mesh
from . import families
from .worker import compiling
from .worker.patches import Patches

Arguments = dict[str, Any]  # of a network's `_forward`, by name


class ComfyModel(ABC, Generic[Shard]):
    """How to split one family of ComfyUI's networks. The caller and each worker wrap their own copy of the network."""

    blocks: list[nn.Module]  # as block patches count them
    on_demand: list[nn.Module]  # what runs once per prompt, and not at every step
    widest_layer: nn.Module
    text_layers: Sequence[nn.Module] = ()  # in the blocks: the linear layers whose input depends only on `context`
    is_compiled = False
    is_variant = False  # a class whose code we have not read, which runs unsplit if its comparison fails

    def __init__(self, network: Any) -> None:
        self.network = network

    @staticmethod
    def of(network: Any) -> ComfyModel[Any] | None:
        """The wrapper for `network`, or None if no file here serves its class."""
        families.modules("transformer")
        return next((kind(network) for kind in ComfyModel.__subclasses__() if kind.serves(network)), None)  # type: ignore[abstract]

    @staticmethod
    @abstractmethod
    def serves(network: Any) -> bool: ...

    @property
    def all_blocks(self) -> list[nn.Module]:
        """With those of any side branch, in the order in which they run."""
        return self.blocks

    def forward(self, arguments: Arguments) -> Any:
        """The network's `_forward`. Its outer `forward` has run in the caller."""
        with compiling.outside_graphs(self.blocks) if self.is_compiled else nullcontext():
            return self.network._forward(**arguments)

    def for_sending(self, arguments: Arguments) -> Arguments:
        """The same call without what would only slow it down."""
        return arguments

    @abstractmethod
    def workload(self, arguments: Arguments) -> Workload: ...

    @abstractmethod
    def activation_bytes(self, arguments: Arguments, layout: Layout) -> int: ...

    @abstractmethod
    def run_shard(self, arguments: Arguments, mesh: Mesh, kernels: Kernels, patches: Patches | None = None) -> Shard:
        """This rank's part of the output of `forward`."""

    @abstractmethod
    def shard_of(self, output: Any, arguments: Arguments, mesh: Mesh) -> Shard:
        """This rank's part of a whole output."""

    @abstractmethod
    def merge(self, shards: list[Shard], arguments: Arguments) -> Any:
        """What `_forward` returns, on the device of its input."""

    @abstractmethod
    def tiny(self, num_ranks: int) -> tuple[nn.Module, Arguments]:
        """A tiny random network of the same class, and a call that uses most of it."""

    @abstractmethod
    def small_call(self, arguments: Arguments, num_ranks: int) -> Arguments:
        """The same call on a few tokens of noise."""

    @abstractmethod
    def error(self, shard: Shard, output: Any) -> float:
        """The largest difference between a shard and that part of the whole output."""
