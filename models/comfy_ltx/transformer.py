"""The resident for ComfyUI's LTX models. ComfyUI can be imported only once the first one has been told where it is."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ...parallel import memory
from ...parallel.attention.chooser import Kernels
from ...parallel.workers.resident import Job, Resident
from . import host

if TYPE_CHECKING:
    from .weights import Weights


class Transformer(Resident):
    def __init__(self, job: Job, source: dict[str, Any]) -> None:
        self._weights: Weights | None = None
        self._source, self._version, self._device = source, "", job.device
        self._mode, self._mode_for = "", -1  # kept when offloaded, as choosing takes all ranks
        self._kernels: dict[tuple[str, str | None], tuple[Kernels, Any]] = {}
        job.locate(source["file"])

    @classmethod
    def import_libraries(cls, job: Job, source: dict[str, Any]) -> None:
        host.enter(job, source["comfyui"])

    def forward(
        self, job: Job, state: dict[str, Any], inputs: dict[str, Any], backend: str | None, working_bytes: int
    ) -> dict[str, Any] | None:
        """This rank's part of the model's output. `state` holds the weight patches; `backend` names an attention."""
        from .forward import run_part, workload
        from .selfcheck import check_split

        check_split(job, self._patched(job, state).model)
        # The first call, a larger one, or one so much smaller that it is not the other stage of the same graph.
        if not self._mode_for / 8 <= working_bytes <= self._mode_for:
            self._mode, self._mode_for = self._patched(job, state).choose_mode(job, working_bytes), working_bytes
        if not self._patched(job, state).can_place(job, self._mode, self._mode_for):
            self.offload()
        weights = self._patched(job, state)
        weights.place(job, self._mode, self._mode_for)
        kernels, kernel = self._kernels_for(job, backend)
        slowdown = kernel.lead if kernels.override == "auto" else 1.0
        mesh = job.plan(replace(workload(weights.model, inputs), lse_slowdown=slowdown))
        if mesh is None:
            weights.idle_pass(job)
            return None
        if backend:
            inputs["transformer_options"]["optimized_attention_override"] = lambda _, *a, **k: kernel.function(*a, **k)
        if mesh.layout.workers == 1 and kernels.override == "auto":
            kernels.report(f"{kernel.name} (as without the launcher)")
        with weights.running(job):
            return run_part(weights.model, inputs, mesh, kernels)

    def read_text(
        self, job: Job, state: dict[str, Any], context: torch.Tensor, options: dict[str, Any], working_bytes: int
    ) -> Any:
        """The text connectors' output, from rank 0. They are a small share of a run, so they are not split."""
        weights = self._patched(job, state)
        job.idle = job.group.rank > 0
        if job.idle:
            return None
        job.make_room(working_bytes)
        with weights.reading_text(job):
            return weights.model.preprocess_text_embeds(context.to(job.device), **options)

    def resident_bytes(self, job: Job) -> dict[str, int] | None:
        return self._weights.resident_bytes() if self._weights else None

    def offload(self) -> None:
        if self._weights:
            self._weights = None
            memory.give_back(self._device)

    def _patched(self, job: Job, state: dict[str, Any]) -> Weights:
        from .weights import Weights

        if self._weights is None or state["version"] != self._version:
            self.offload()
            self._weights, self._version = Weights(job, self._source, state), state["version"]
        return self._weights

    def _kernels_for(self, job: Job, backend: str | None) -> tuple[Kernels, Any]:
        from .kernel import ComfyKernel

        key = (job.kernels.override, backend)
        if key not in self._kernels:
            kernel = ComfyKernel(backend)
            self._kernels[key] = job.kernels.preferring(kernel), kernel
        return self._kernels[key]
