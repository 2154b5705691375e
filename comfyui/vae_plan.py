"""What a family declares of its VAE, in its `vae.py`, as `plan(first_stage_model) -> VaePlan | None`."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import nn

from ..models.decode.driver import Tile
from ..models.decode.runner import Shard
from ..parallel.decode.layers import Layers
from . import families

Model = TypeVar("Model", bound=nn.Module)


class Coder(ABC, Generic[Model]):
    """A VAE's decoder or its encoder. The caller and each worker wrap their own `first_stage_model`.

    One call of that model's `decode` or `encode` becomes `tiles` in the caller, a `run` of each on the workers, and a
    `join` in the caller. Volumes are [batch, channels, frames, height, width].
    """

    modules: tuple[str, ...]  # below the model: all that workers hold and run
    method: str = ""  # of the model itself, if workers run one around those

    def __init__(self, model: Model) -> None:
        self.model = model

    @cached_property
    def layers(self) -> Layers:
        return self.read_layers()

    @abstractmethod
    def read_layers(self) -> Layers:
        """Where the modules look sideways."""

    @abstractmethod
    def tiles(self, volume: torch.Tensor, device: torch.device) -> list[Tile]:
        """Noise is drawn, and sizes are chosen, as ComfyUI would on `device`."""

    def run(self, shard: Shard) -> torch.Tensor:
        return getattr(self.model, self.method)(shard.volume)

    def join(self, volume: torch.Tensor, outputs: Iterator[torch.Tensor], buffer: torch.Tensor | None) -> torch.Tensor:
        """What the model returns for `volume`, in `buffer` if there is one. By default, tiles are runs of the batch."""
        parts = [next(outputs)]
        while sum(map(len, parts)) < len(volume):
            parts.append(next(outputs))
        output = parts[0] if len(parts) == 1 else torch.cat(parts)
        return output if buffer is None else buffer.copy_(output)


class Decoder(Coder[Model]):
    blends = False  # if not, tiles are runs of the batch, and workers write them straight into the video

    @abstractmethod
    def output_shape(self, shape: torch.Size) -> tuple[int, ...]:
        """Of the video of a latent of `shape`."""


@dataclass(frozen=True)
class VaePlan:
    decoder: Decoder
    encoder: Coder
    tiles_itself: bool = False  # as ComfyUI's `handles_tiling`
    stays_because: str = ""  # a sentence, if this VAE can only run in ComfyUI's process


def plan_of(model: nn.Module) -> VaePlan | None:
    return next(filter(None, (family.plan(model) for family in families.modules("vae"))), None)


def is_class(model: nn.Module, package: str, *names: str) -> bool:
    """By name, as a ComfyUI need not have every family."""
    return type(model).__module__.startswith(package + ".") and type(model).__name__ in names


def with_stand_ins(model: Model, **stand_ins: object) -> Model:
    """A shallow copy whose own code finds these in place of its methods or submodules."""
    twin = copy.copy(model)
    vars(twin).update(stand_ins)
    return twin
