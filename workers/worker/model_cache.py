"""The runners of one worker: building them by name, keeping their reusable inputs, and letting them go."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from typing import Any

import torch

from ...parallel import memory
from ...parallel.files import Stamps, require_unchanged
from ...parallel.packet import map_leaves
from ..protocol import KEPT_PREFIX, Arguments
from .context import ModelRunner, WorkerContext, import_class


class ModelCache:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._runners: dict[str, ModelRunner] = {}  # the least recently used first
        self._kept: dict[str, dict[str, Any]] = {}
        self._files: dict[str, Stamps] = {}  # that each runner was built from
        self._frozen_modules = 0

    def __contains__(self, key: str) -> bool:
        return key in self._runners

    def restore_arguments(self, key: str, arguments: Arguments) -> dict[str, Any]:
        """The call's arguments, with the values that crossed earlier put back in their places."""
        # A message's tensors share one buffer, so a small one that stays would keep, say, an old LoRA alive.
        new = {name: v.clone() if isinstance(v, torch.Tensor) else v for name, v in arguments.new.items()}
        known = self._kept.get(key, {}) | new
        kept = self._kept[key] = {name: known[name] for name in arguments.kept}
        return map_leaves(
            arguments.values,
            lambda leaf: kept[leaf] if isinstance(leaf, str) and leaf.startswith(KEPT_PREFIX) else leaf,
        )

    def get(self, key: str, ctx: WorkerContext, factory: str, source: Any) -> ModelRunner:
        runner = self._runners.pop(key, None)
        if runner is None:
            runner = self.import_runner(ctx, factory, source)(ctx, source)
            self._files[key] = dict(ctx.located)
        self._runners[key] = runner
        return runner

    def check_files(self, key: str, ctx: WorkerContext) -> None:
        """After a call. Weights are views of their files, so one that has changed may have put anything into them."""
        try:
            require_unchanged(self._files[key] | (self._runners[key].lora_files or {}) | ctx.located)
        except ValueError:
            del self._runners[key], self._files[key]
            raise

    def missing_bytes(self) -> dict[str, int]:
        return {key: runner.missing_bytes for key, runner in self._runners.items()}

    def make_room(self, num_bytes: int | None, but: str | None = None) -> None:
        """Offload weights until so many bytes are free beside the device's reserve, or all weights for None."""
        for key, runner in sorted(self._runners.items(), key=lambda entry: entry[1].leaves_last):
            if key == but or not runner.held_bytes:
                continue
            free = memory.free_bytes(self._device) - memory.reserve_bytes(self._device)
            if num_bytes is not None and free >= num_bytes:
                break
            runner.offload(None if num_bytes is None else num_bytes - free)
            memory.give_back(self._device)

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._runners.pop(key, None)
            self._kept.pop(key, None)
            self._files.pop(key, None)
        memory.give_back(self._device)

    def import_runner(self, ctx: WorkerContext, factory: str, source: Any) -> type[ModelRunner]:
        """Import a runner's class and its libraries, and hide those from the garbage collector.

        They hold half a million objects that never die, and every collection would walk through them all.
        """
        gc.disable()
        try:
            found = import_class(factory, ModelRunner)
            found.import_libraries(ctx, source)
        finally:
            gc.enable()
        # Frozen cycles are never collected, so no model may exist.
        if not self._runners and len(sys.modules) != self._frozen_modules:
            self._frozen_modules = len(sys.modules)
            gc.collect()
            gc.freeze()
        return found
