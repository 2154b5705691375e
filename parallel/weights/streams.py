"""Copying weights from mapped files to a GPU while it computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from .pieces import take_apart


class Streamer:
    """A thread does the copying, because a copy from memory that is not pinned holds up whoever asks for it.

    Pinning the mapping would give every worker its own copy of the checkpoint.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._thread = ThreadPoolExecutor(1, "splitreel-stream")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def fetch(self, weights: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """Start the copies. The function returned waits, and gives the weights on the device."""
        stream = self._stream
        if stream is None:
            return lambda: list(weights)
        apart = [take_apart(weight) for weight in weights]
        sources = [piece for pieces, _ in apart for piece in pieces]
        targets = [torch.empty_like(piece, device=self._device) for piece in sources]
        # The allocator may have handed out memory that kernels queued earlier are still reading.
        vacant = torch.cuda.current_stream(self._device).record_event()

        def copy() -> None:
            torch.cuda.set_device(self._device)  # a new thread starts on GPU 0, and would open a context there
            with torch.inference_mode(), torch.cuda.stream(stream):
                stream.wait_event(vacant)
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source, non_blocking=True)
                stream.synchronize()

        copying = self._thread.submit(copy)

        def finish() -> list[torch.Tensor]:
            copying.result()
            arrived = iter(targets)
            return [rebuild(arrived) for _, rebuild in apart]

        return finish
