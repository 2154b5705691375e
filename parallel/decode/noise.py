"""Noise that the caller drew, handed to a decoder in place of its own draws.

The caller draws in the order, on the device and from the generator that one process would use. So noise depends on
neither the worker nor its GPU (CUDA's sequence differs between models of card), and the generator ends where it
would have.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_ADVICE = "Its code has changed: update Splitreel, or decode without the launcher."


@contextmanager
def given_noise(noise: Sequence[torch.Tensor], device: torch.device) -> Iterator[None]:
    """Answer each `torch.randn` and `torch.randn_like` with the next of `noise`; all of it must be asked for."""
    if not noise:  # Watching every call of torch slows a decoder of small layers.
        before = _generator_state(device)
        yield
        if not torch.equal(before, _generator_state(device)):
            raise RuntimeError(f"The decoder drew noise where none was expected. {_ADVICE}")
        return
    waiting = deque(noise)
    with _Replay(waiting, device):
        yield
    if waiting:
        raise RuntimeError(f"The decoder left {len(waiting)} of {len(noise)} noise tensors unused. {_ADVICE}")


def _generator_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


class _Replay(TorchFunctionMode):
    def __init__(self, waiting: deque[torch.Tensor], device: torch.device) -> None:
        super().__init__()
        self._waiting = waiting
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.randn_like:
            shape = tuple(args[0].shape)
        elif func is torch.randn:
            shape = tuple(args[0] if len(args) == 1 and not isinstance(args[0], int) else args)
        else:
            return func(*args, **(kwargs or {}))
        expected = tuple(self._waiting[0].shape) if self._waiting else None
        if shape != expected:
            raise RuntimeError(f"The decoder drew noise of shape {shape} where {expected} was expected. {_ADVICE}")
        # Tiles may share one tensor, and a decoder is free to change its noise in place.
        return self._waiting.popleft().to(self._device, copy=True)
