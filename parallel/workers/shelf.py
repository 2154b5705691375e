"""The residents of one worker: building them by name, keeping their reusable inputs, and letting them go."""

from __future__ import annotations

import gc
import importlib
import re
import sys
from collections.abc import Iterable
from typing import Any

import torch

from .. import memory
from .messages import map_leaves
from .resident import Job, Resident
from .reuse import KEPT_PREFIX

_PACKAGE = __name__.rsplit(".", 3)[0]


class Shelf:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._residents: dict[str, Resident] = {}  # the least recently used first
        self._kept: dict[str, dict[str, Any]] = {}
        self.offloaded: set[str] = set()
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
        self.offloaded.discard(key)
        return resident

    def make_room(self, num_bytes: int | None, but: str | None = None) -> None:
        """Offload residents until so many bytes are free, or all of them for None."""
        for key, resident in self._residents.items():
            if key != but and key not in self.offloaded:
                if num_bytes is not None and memory.free_bytes(self._device) >= num_bytes:
                    break
                resident.offload()
                memory.give_back(self._device)
                self.offloaded.add(key)

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._residents.pop(key, None)
            self._kept.pop(key, None)
            self.offloaded.discard(key)
        memory.give_back(self._device)

    def _import(self, job: Job, factory: str, source: Any) -> type[Resident]:
        """Libraries hold half a million objects that never die, and every collection would walk through them all."""
        gc.disable()
        try:
            found = _resident_class(factory)
            found.import_libraries(job, source)
        finally:
            gc.enable()
        # Frozen cycles are never collected, so no model may exist.
        if not self._residents and len(sys.modules) != self._frozen_modules:
            self._frozen_modules = len(sys.modules)
            gc.collect()
            gc.freeze()
        return found


def _resident_class(factory: str) -> type[Resident]:
    """Only this package's residents can be named: "models.some.module:Class"."""
    match = re.fullmatch(r"(\w+(?:\.\w+)*):(\w+)", factory)
    found = getattr(importlib.import_module(f"{_PACKAGE}.{match[1]}"), match[2], None) if match else None
    if not (isinstance(found, type) and issubclass(found, Resident)):
        raise ValueError(f"{factory} is not a model that workers can hold")
    return found
