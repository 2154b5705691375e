"""The text's keys and values, which every rank would otherwise project in full at every step.

They are kept between steps where a model allows it. Otherwise the ranks divide the text's rows, if their link is quick.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...parallel.group import take
from ...parallel.hooks import replaced
from ...parallel.layout import Mesh
from ...parallel.topology import Topology
from ..family import Family
from ..shared.ambient import Ambient

_MOST_TEXTS = 3  # a prompt, its negative, and both in one batch
_LEAST_GAIN = 2  # of the time saved, over that of the all-gather: ranks also wait for each other there


class _Use(NamedTuple):
    """What decides a text's projections, beside the text and the weights."""

    samples: range
    settings: Ambient


class TextProjections:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._texts: list[tuple[Tensor, _Use, dict[nn.Module, Tensor]]] = []
        self.project: Callable[[nn.Linear, Tensor], Tensor] | None = None  # in the present call
        self._groups = {layer: group for group in family.text_layers for layer in group}
        for layer in self._groups:
            vars(layer).update(forward=MethodType(_forward, layer), splitreel_text=self)

    def clear(self) -> None:
        self._texts.clear()

    @contextmanager
    def applied(
        self, text: Tensor, settings: Ambient, mesh: Mesh, topology: Topology, spare_bytes: Callable[[], int] | None
    ) -> Iterator[None]:
        """Around a call. Without `spare_bytes` nothing is kept, as a patch may give the layers other texts."""
        kept = self._kept_for(text, _Use(mesh.samples(len(text)), settings), spare_bytes) if spare_bytes else None
        ahead: dict[nn.Linear, tuple[Tensor, Tensor]] = {}  # the input and the output of a group's further layers

        def divide(layer: nn.Linear, rows: Tensor) -> Tensor:
            if layer not in ahead or ahead[layer][0] is not rows:
                group = self._groups[layer]
                if not _pays_to_divide(group, rows, mesh, topology):
                    return type(layer).forward(layer, rows)
                ahead.update((each, (rows, out)) for each, out in zip(group, _divided(group, rows, mesh), strict=True))
            return ahead.pop(layer)[1]

        def project(layer: nn.Linear, rows: Tensor) -> Tensor:
            if kept is None:
                return divide(layer, rows)
            if layer not in kept:
                kept[layer] = type(layer).forward(layer, rows)
            return kept[layer]

        # Whether a rank has room to keep them is its own affair, so it must not decide on an exchange.
        is_refused = kept is None and spare_bytes is not None and self._family.is_text_constant
        with replaced(self, "project", None if is_refused else project):
            yield

    def _kept_for(self, text: Tensor, use: _Use, spare_bytes: Callable[[], int]) -> dict[nn.Module, Tensor] | None:
        """A worker gets the very same tensor for as long as the text stays."""
        kept = next((kept for other, its, kept in self._texts if other is text and its == use), None)
        if kept is None and self._family.is_text_constant and len(self._texts) < _MOST_TEXTS:
            width = sum(layer.out_features for layer in self._groups)
            if len(use.samples) * text.shape[1] * text.element_size() * width <= spare_bytes():
                self._texts.append((text, use, kept := {}))
        return kept


def _forward(layer: Any, rows: Tensor) -> Tensor:
    project = layer.splitreel_text.project
    return project(layer, rows) if project else type(layer).forward(layer, rows)


def _pays_to_divide(layers: Sequence[nn.Linear], rows: Tensor, mesh: Mesh, topology: Topology) -> bool:
    ranks = mesh.sequence.size
    bandwidth, latency = topology.link(mesh.layout.ranks, ranks)
    values = len(layers) * math.prod(rows.shape[:-1]) * layers[0].out_features * (1 - 1 / ranks)  # of the other ranks
    seconds_saved = 2 * values * layers[0].in_features / topology.flops
    return seconds_saved > _LEAST_GAIN * (latency + values * rows.element_size() / bandwidth)


def _divided(layers: Sequence[nn.Linear], rows: Tensor, mesh: Mesh) -> tuple[Tensor, ...]:
    """Each layer's output, for which a rank computes its own rows. One all-gather carries them all."""
    runs = mesh.token_runs(rows.shape[1])
    own = take(rows, 1, runs[mesh.sequence.rank])
    shards = torch.stack([type(layer).forward(layer, own) for layer in layers])
    return mesh.sequence.all_gather(shards, 2, [len(run) for run in runs], "text").unbind()
