"""Copying weights from mapped files to a device while it computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch

from .. import memory
from .inventory import take_apart


class Streamer:
    """A thread does the copying, because a copy from memory that is not pinned holds up whoever asks for it.

    Pinning the mapping would give every worker its own copy of the checkpoint.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._thread = ThreadPoolExecutor(1, "splitreel-stream")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(self, weight: torch.Tensor) -> torch.Tensor:
        """`weight` on the device, now."""
        if memory.reads_host_memory(self._device):
            return weight
        pieces, rebuild = take_apart(weight)
        return rebuild(piece.to(self._device, copy=True) for piece in pieces)

    def start_upload(self, weights: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """Start the copies. The function returned waits, and gives the weights on the device; call it once."""
        if not weights or memory.reads_host_memory(self._device):
            return lambda: list(weights)
        apart = [take_apart(weight) for weight in weights]
        sources = [piece for pieces, _ in apart for piece in pieces]
        targets = [torch.empty_like(piece, device=self._device) for piece in sources]
        # The allocator may have handed out memory that kernels queued earlier are still reading.
        vacant = torch.cuda.current_stream(self._device).record_event() if self._stream else None
        copying = self._thread.submit(self._copy, targets, sources, vacant)

        def finish() -> list[torch.Tensor]:
            copying.result()
            arrived = iter(targets)
            uploaded = [rebuild(arrived) for _, rebuild in apart]
            targets.clear()  # so that each is freed as soon as its cast or patched copy exists
            return uploaded

        return finish

    @torch.inference_mode()
    def _copy(self, targets: list[torch.Tensor], sources: list[torch.Tensor], vacant: torch.cuda.Event | None) -> None:
        stream = self._stream
        if stream is not None and vacant is not None:
            torch.cuda.set_device(self._device)  # a new thread starts on GPU 0, and would open a context there
            stream.wait_event(vacant)
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        if stream is not None:
            stream.synchronize()
