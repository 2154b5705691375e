"""The residents of one worker: building them by name, keeping their reusable inputs, and letting them go."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from typing import Any

import torch

from ...parallel import memory
from ...parallel.packet import map_leaves
from ..protocol import KEPT_PREFIX
from .context import Job, Resident, import_class


class Shelf:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._residents: dict[str, Resident] = {}  # the least recently used first
        self._kept: dict[str, dict[str, Any]] = {}
        self._frozen_modules = 0

    def keys(self) -> list[str]:
        return list(self._residents)

    def restore_arguments(self, key: str, call: dict[str, Any]) -> dict[str, Any]:
        """The call's arguments, with the values that crossed earlier put back in their places."""
        # A message's tensors share one buffer, so a small one that stays would keep, say, an old LoRA alive.
        new = {name: v.clone() if isinstance(v, torch.Tensor) else v for name, v in call["new"].items()}
        known = self._kept.get(key, {}) | new
        kept = self._kept[key] = {name: known[name] for name in call["kept"]}
        return map_leaves(
            call["arguments"],
            lambda leaf: kept[leaf] if isinstance(leaf, str) and leaf.startswith(KEPT_PREFIX) else leaf,
        )

    def get(self, key: str, job: Job, factory: str, source: Any) -> Resident:
        resident = self._residents.pop(key, None) or self._import(job, factory, source)(job, source)
        self._residents[key] = resident
        return resident

    def missing_bytes(self) -> dict[str, int]:
        return {key: resident.missing_bytes for key, resident in self._residents.items()}

    def make_room(self, num_bytes: int | None, but: str | None = None) -> None:
        """Offload weights until so many bytes are free beside the device's reserve, or all weights for None."""
        for key, resident in self._residents.items():
            if key == but or not resident.held_bytes:
                continue
            free = memory.free_bytes(self._device) - memory.reserve_bytes(self._device)
            if num_bytes is not None and free >= num_bytes:
                break
            resident.offload(None if num_bytes is None else num_bytes - free)
            memory.give_back(self._device)

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._residents.pop(key, None)
            self._kept.pop(key, None)
        memory.give_back(self._device)

    def _import(self, job: Job, factory: str, source: Any) -> type[Resident]:
        """Libraries hold half a million objects that never die, and every collection would walk through them all."""
        gc.disable()
        try:
            found = import_class(factory, Resident)
            found.import_libraries(job, source)
        finally:
            gc.enable()
        # Frozen cycles are never collected, so no model may exist.
        if not self._residents and len(sys.modules) != self._frozen_modules:
            self._frozen_modules = len(sys.modules)
            gc.collect()
            gc.freeze()
        return found
