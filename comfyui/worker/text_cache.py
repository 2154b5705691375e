"""Keeping the text's keys and values between steps. Every rank would otherwise project the whole text at each one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ...parallel.hooks import replaced

_MOST_TEXTS = 3  # a prompt, its negative, and both in one batch


class TextCache:
    """`layers` are linear, and their input depends on nothing but the text."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._entries: list[tuple[torch.Tensor, range, dict[nn.Module, torch.Tensor]]] = []

    def clear(self) -> None:
        self._entries.clear()

    @contextmanager
    def applied(self, text: torch.Tensor, samples: range, spare_bytes: Callable[[], int]) -> Iterator[None]:
        """Around a pass on these samples. A worker gets the very same tensor for as long as the text stays."""
        outputs = next((kept for other, those, kept in self._entries if other is text and those == samples), None)
        if outputs is None and self._layers and len(self._entries) < _MOST_TEXTS:
            size = len(samples) * text.shape[1] * text.element_size() * sum(each.out_features for each in self._layers)
            if size <= spare_bytes():
                self._entries.append((text, samples, outputs := {}))
        with ExitStack() as stack:
            for layer in self._layers if outputs is not None else ():
                stack.enter_context(replaced(layer, "forward", partial(_once, outputs, layer, layer.forward)))
            yield


def _once(outputs: Any, layer: nn.Module, forward: Callable[..., torch.Tensor], text: torch.Tensor) -> Any:
    if layer not in outputs:
        outputs[layer] = forward(text)
    return outputs[layer]
