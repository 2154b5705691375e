"""What a model's weights are, where each one sits in its modules, and how it is made ready on a device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

Rebuild = Callable[[Iterator[torch.Tensor]], torch.Tensor]

_GOLDEN_RATIO = 0.6180339887
# Patching works on float32 copies of a weight: the weight itself, the update, and what rounding them needs.
_PATCH_BYTES_PER_VALUE = 12


@dataclass(frozen=True)
class ModelWeights:
    """A model whose weights are views of mapped files. Names are those of `model.named_parameters()`."""

    model: nn.Module
    blocks: Sequence[nn.Module] = ()  # in the order in which a forward pass calls them
    on_demand: Sequence[nn.Module] = ()  # called seldom, such as once per prompt; they may be nested
    dtype_of: Callable[[str, torch.Tensor], torch.dtype | None] = lambda name, stored: None  # None: as stored
    is_private: Callable[[str], bool] = lambda name: False  # differs between ranks, so it cannot be sharded


@dataclass(frozen=True)
class WeightEdit:
    """A change to one weight, such as a LoRA's. Edits of equal `version` give the same result."""

    version: object
    # Reads the weight from its module, where it is on the device, and returns a changed copy.
    apply: Callable[[], torch.Tensor] = field(compare=False)
    num_bytes: int = field(default=0, compare=False)  # that `apply` brings from the host
    is_uncast: bool = False  # the weight keeps its stored dtype


class Weight:
    """One parameter or buffer. Its `stored` tensor is never changed; others take its place in the modules."""

    def __init__(self, name: str, stored: torch.Tensor, dtype: torch.dtype | None, unit: nn.Module) -> None:
        self.name, self.stored = name, stored
        self.unit = unit  # the innermost block or on-demand module around it, or else the whole model
        self.dtype = self._cast = None if dtype == stored.dtype else dtype
        self.stored_bytes, self.device_bytes = num_bytes(stored), num_bytes(stored, dtype)
        self.places: list[tuple[dict[str, Any], str]] = []  # more than one where weights are tied
        self.edit: WeightEdit | None = None
        self.kept: torch.Tensor | None = None  # ready on the device, between calls too
        self.generation = 0  # of the scan that found it

    @property
    def upload_bytes(self) -> int:
        """What crosses from the host each time that it is made ready."""
        return self.stored_bytes + (self.edit.num_bytes if self.edit else 0)

    @property
    def transit_bytes(self) -> int:
        """What it takes of the device from its upload to its use."""
        return max(self.stored_bytes, self.device_bytes)

    @property
    def scratch_bytes(self) -> int:
        """What `ready` needs for a moment, beyond `transit_bytes`."""
        if self.edit:
            return _PATCH_BYTES_PER_VALUE * self.stored.numel() + self.edit.num_bytes
        return min(self.stored_bytes, self.device_bytes) if self.dtype else 0

    def set_edit(self, edit: WeightEdit | None) -> None:
        """While it is not kept on the device, as its size there may change."""
        self.edit, self.dtype = edit, None if edit and edit.is_uncast else self._cast
        self.device_bytes = num_bytes(self.stored, self.dtype)

    def ready(self, uploaded: torch.Tensor) -> torch.Tensor:
        """Cast and patch a copy of `stored` that is on the device. A quantised weight stays quantised."""
        tensor = uploaded.to(self.dtype) if self.dtype else uploaded
        if self.edit is None:
            return tensor
        self.install(tensor)
        try:
            return self.edit.apply()
        finally:
            self.restore()

    def install(self, tensor: torch.Tensor) -> None:
        for table, key in self.places:
            table[key] = tensor

    def restore(self) -> None:
        """Leave in the modules what is there between calls."""
        self.install(self.stored if self.kept is None else self.kept)

    def keep(self, tensor: torch.Tensor | None) -> None:
        self.kept = tensor
        self.restore()


def scan(weights: ModelWeights, known: Sequence[Weight] = ()) -> list[Weight]:
    """The model's weights, whose stored tensors must be in place. Those among `known` keep their state."""
    by_tensor = {id(weight.stored): weight for weight in known}
    generation = max((weight.generation + 1 for weight in known), default=0)
    found: dict[int, Weight] = {}
    for prefix, module, unit in _walk(weights.model, "", weights.model, {*weights.blocks, *weights.on_demand}):
        tables: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
        for table in tables:
            for key, tensor in table.items():
                if tensor is None:
                    continue
                weight = found.get(id(tensor))
                if weight is None:
                    weight = by_tensor.get(id(tensor))
                    if weight is None:
                        weight = Weight(prefix + key, tensor, weights.dtype_of(prefix + key, tensor), unit)
                        weight.generation = generation
                    weight.places = []
                    found[id(tensor)] = weight
                elif weight.unit is not unit:  # tied across blocks, so it must be there throughout
                    weight.unit = weights.model
                weight.places.append((table, key))
    return list(found.values())


def offload_order(blocks: Sequence[Sequence[Weight]]) -> list[tuple[int, Weight]]:
    """Each block weight with its block's index, those that should leave the device first in front.

    Any front of this list takes about as much from every block. So each fetch has a whole block's work to hide behind,
    and little memory is needed for weights in transit. Large weights go first, because they take the fewest copies.
    """
    keyed = []
    for index, block in enumerate(blocks):
        # The first block's fetch has nothing to hide behind, so its turn comes last.
        turn = -(index * _GOLDEN_RATIO % 1)
        bytes_before = 0
        for weight in sorted(block, key=lambda weight: -weight.device_bytes):
            keyed.append(((bytes_before, turn), index, weight))
            bytes_before += weight.device_bytes
    keyed.sort(key=lambda entry: entry[0])
    return [(index, weight) for _, index, weight in keyed]


def _walk(
    module: nn.Module, prefix: str, unit: nn.Module, units: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    unit = module if module in units else unit
    yield prefix, module, unit
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.", unit, units)


def take_apart(weight: Any) -> tuple[list[torch.Tensor], Rebuild]:
    """The plain tensors inside `weight`, and a function that makes its like from others. That keeps no data alive."""
    if not hasattr(weight, "__tensor_flatten__"):
        return [weight.detach()], next
    names, context = weight.__tensor_flatten__()
    kind, shape, stride = type(weight), weight.shape, weight.stride()

    def rebuild(pieces: Iterator[torch.Tensor]) -> torch.Tensor:
        return kind.__tensor_unflatten__({name: next(pieces) for name in names}, context, shape, stride)

    return [getattr(weight, name) for name in names], rebuild


def num_bytes(weight: torch.Tensor, dtype: torch.dtype | None = None) -> int:
    """The size of `weight`, or of its cast to `dtype`."""
    if dtype is not None and dtype != weight.dtype:
        return weight.numel() * dtype.itemsize
    return sum(piece.numel() * piece.element_size() for piece in take_apart(weight)[0])
