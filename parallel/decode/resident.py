"""What every decoder on a worker does with its weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .. import memory
from ..workers.resident import Job, Resident


class DecoderResident(Resident):
    """Holds `decoder`, whose weights should be mapped from a file or a message: then offloading copies nothing."""

    def hold(self, decoder: nn.Module, dtype: torch.dtype) -> None:
        self.decoder: Any = decoder.eval().requires_grad_(False)
        self.weights = decoder.state_dict()
        self._dtype, self._device = dtype, torch.device("cpu")
        self._arrived = False

    def rest(self, job: Job) -> int:
        """Hand unused memory back, and say how many bytes this worker still holds."""
        memory.give_back(job.device)
        return memory.used_bytes(job.device)

    def arrive(self, job: Job, working_bytes: int) -> None:
        """Bring the weights to the device, with room to work. Needs no other rank."""
        arriving = 0 if self._arrived else sum(tensor.numel() for tensor in self.weights.values())
        job.make_room(arriving * self._dtype.itemsize + working_bytes)
        if not self._arrived:
            self.decoder.to(job.device, self._dtype)
        self._device, self._arrived = job.device, True

    def offload(self) -> None:
        self.decoder.load_state_dict(self.weights, assign=True)
        self._arrived = False
        if self._device.type == "cuda":
            memory.give_back(self._device)
