"""The runner for ComfyUI's models. ComfyUI can be imported only once the first one has been told where it is."""

from __future__ import annotations

from typing import Any

import torch

from ...workers.worker.context import Job
from ..runner import ModelRunner
from . import host


class ComfyRunner(ModelRunner):
    @classmethod
    def import_libraries(cls, job: Job, source: dict[str, Any]) -> None:
        host.enter(job, source["source"]["comfyui"])
        super().import_libraries(job, source)

    def read_text(
        self,
        job: Job,
        context: torch.Tensor,
        options: dict[str, Any],
        working_bytes: int,
        loras: Any,
        lora_version: Any,
    ) -> torch.Tensor | None:
        """The text connectors' output, from rank 0. They are a small share of a run, so they are not split."""
        self.use_loras(job, loras, lora_version)
        job.idle = job.group.rank > 0
        if job.idle:
            return None
        job.make_room(working_bytes)
        may_stay = job.weights in ("auto", "replicate")
        network: Any = self.adapter.weights.model
        with self.weights.serving_on_demand(job.room(self.held_bytes) - working_bytes if may_stay else 0):
            return network.preprocess_text_embeds(context.to(job.device), **options)
