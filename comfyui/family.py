"""What a family of models declares about its transformer. It says what is split; `worker/splitter.py` does it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..parallel.estimate import Workload
from ..parallel.layout import Layout
from . import families
from .step import Step

Arguments = dict[str, Any]  # of a call, by name
Output = torch.Tensor | list[torch.Tensor]  # of a network: the video, or the video and the audio
Cut = Callable[[Step, Any], object]  # gives this rank's shard of an argument, and leaves a shard as it is
Wrapper = Callable[..., object]  # is given the step, then the method that it stands for, then that method's arguments


@dataclass(frozen=True)
class Part:
    """A stock block, or a layer of one. Apart from its `attention`, it works on each token alone."""

    stream: str = "x"  # the argument that holds the tokens, alone or first in a tuple
    followers: Mapping[str, Cut] = field(default_factory=dict)  # those with an entry for each token
    attention: Wrapper | None = None  # for a layer whose attention needs other ranks' tokens
    outputs: Sequence[int] = (0,)  # those of its results that hold tokens
    is_block: bool = False
    works_in_place: bool = False
    # Whether a call by other code than its own block can be split.
    accepts: Callable[[Step, Arguments], bool] = lambda step, arguments: True


@dataclass(frozen=True)
class SplitPlan:
    """Tokens are cut as they enter the first block. One of the `wrappers` gathers them after the output layer."""

    parts: Mapping[nn.Module, Part]
    wrappers: Sequence[tuple[nn.Module, str, Wrapper]]  # for methods outside the blocks, by owner and name
    token_axis: int = 1


class Family(ABC):
    """One network of a family. A subclass stands in `families/<name>/transformer.py`."""

    blocks: list[nn.Module]  # as block patches count them
    widest_layer: nn.Linear
    on_demand: Sequence[nn.Module] = ()  # what runs once per prompt, and not at every step
    # Those that read only the text, which every rank holds. The layers of a group have one input and one shape.
    text_layers: Sequence[Sequence[nn.Linear]] = ()
    is_text_constant = False  # they get the same input at every step
    # A class whose code we have not read. It has all tokens outside the plan's parts, and runs unsplit if its
    # comparison fails.
    is_variant = False
    has_unknown_code = False  # in the present call, which must then take no short cut past a stock layer
    # Methods and layers outside the blocks that other packs replace. All tokens are then gathered after each block.
    replaceable: Sequence[str] = ()

    def __init__(self, network: Any) -> None:
        self.network = network

    @staticmethod
    def of(network: object) -> Family | None:
        families.modules("transformer")
        return next((kind(network) for kind in Family.__subclasses__() if kind.serves(network)), None)  # type: ignore[abstract]

    @staticmethod
    @abstractmethod
    def serves(network: object) -> bool: ...

    @abstractmethod
    def plan(self) -> SplitPlan: ...

    @property
    def all_blocks(self) -> list[nn.Module]:
        """With those of any side branch, in the order in which they run."""
        return self.blocks

    def for_sending(self, arguments: Arguments) -> Arguments:
        """The same call of `_forward`, as plain data and without what would only slow it down."""
        return arguments

    def forward(self, arguments: Arguments, step: Step | None = None) -> Output:
        """`_forward` on the step's samples, given what `for_sending` made. The outer `forward` runs in the caller."""
        return self.network._forward(**(step.own_samples(arguments) if step else arguments))

    def drop_caches(self) -> None:  # noqa: B027
        """Forget what was computed from the weights, as they may change."""

    @abstractmethod
    def workload(self, arguments: Arguments) -> Workload:
        """The size of a call, for the planner."""

    @abstractmethod
    def activation_bytes(self, arguments: Arguments, layout: Layout) -> int: ...

    @abstractmethod
    def tiny(self, num_ranks: int) -> tuple[nn.Module, Arguments]:
        """A tiny random network of the same class, and a call that uses most of it."""

    @abstractmethod
    def small_call(self, arguments: Arguments, num_ranks: int) -> Arguments:
        """The same call on a few tokens of noise."""


def streams(value: Output | tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    """The video, and the audio if there is any."""
    return list(value) if isinstance(value, (list, tuple)) else [value]


def randomise(module: Any, seed: int = 0) -> Any:
    """Weights for a tiny instance. They keep activations near 1, so that no layer's mistake can hide."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in module.state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim >= 2 and name.endswith("weight"):
            weight.copy_(noise * weight[0].numel() ** -0.5)
        elif weight.ndim and weight.is_floating_point():
            weight.copy_(noise * 0.1 + (name.endswith("weight") or "std-of" in name))
    return module.requires_grad_(False).eval()
