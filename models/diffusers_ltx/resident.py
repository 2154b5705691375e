"""A diffusers LTX transformer on a worker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...parallel.attention.split import SplitAttention
from ...parallel.files import FileRef
from ...parallel.planner import choose_layout
from ...parallel.weights.modes import choose_mode
from ...parallel.workers.messages import to_device
from ...parallel.workers.resident import Job, Resident
from . import inputs
from .folder import load_mapped
from .lora import apply_loras
from .split import SplitTransformer
from .weights import ModelWeights


class Transformer(Resident):
    def __init__(self, job: Job, source: dict[str, Any]) -> None:
        self._part: FileRef = source["part"]
        self._dtype: torch.dtype = source["dtype"]
        self._loras: Sequence[tuple[FileRef, float]] = ()
        self._split: SplitTransformer | None = None
        self._weights: ModelWeights | None = None
        self._planned_bytes = 0  # the working memory that the mode was chosen for

    def forward(
        self, job: Job, arguments: inputs.Arguments, loras: Sequence[tuple[FileRef, float]]
    ) -> dict[str, Any] | None:
        """This rank's piece of the output. Pieces go straight to the caller, so none crosses the link."""
        split = self._with_loras(job, loras)
        config = split.model.config
        work = inputs.workload(config, arguments)
        # Of the layout, which may leave workers idle. Those must take the same decisions as the others.
        working_bytes = inputs.working_bytes(config, arguments, choose_layout(job.layout, work, job.machine)[0].workers)
        weights = self._weights_for(job, split.model, working_bytes)
        mesh = job.plan(work)
        if mesh is None:
            weights.blocks.idle_pass(job)
            return None

        batch, tokens, _ = arguments["hidden_states"].shape
        attention = SplitAttention(mesh, tokens, job.kernels)
        with weights.running(job, working_bytes):
            video, *audio = split(to_device(arguments, job.device), attention)
        piece = {"samples": mesh.samples(batch), "tokens": attention.own, "video": video}
        return piece | {"audio": audio[0]} if audio and mesh.sequence.rank == 0 else piece

    def resident_bytes(self, job: Job) -> int:
        """What the weights take of the device between calls."""
        return self._weights.resident_bytes if self._weights else 0

    def offload(self) -> None:
        if self._weights:
            self._weights.offload()

    def _with_loras(self, job: Job, loras: Sequence[tuple[FileRef, float]]) -> SplitTransformer:
        """Other LoRAs start again from the mapped files, so nothing of the last ones can linger."""
        if self._split is None or loras != self._loras:
            self.offload()
            self._split = self._weights = None
            model = load_mapped(job.locate(self._part))
            apply_loras(model, "transformer", [(job.locate(file), strength) for file, strength in loras])
            self._split, self._loras = SplitTransformer(model), loras
        return self._split

    def _weights_for(self, job: Job, model: Any, working_bytes: int) -> ModelWeights:
        """All ranks take the same branches here, as some are collectives."""
        if self._weights and job.weights == "auto" and working_bytes > self._planned_bytes:
            self._planned_bytes = working_bytes
            job.make_room(working_bytes)
            if job.free_bytes() < working_bytes:  # a second stage may need a leaner mode than the first
                self.offload()
                self._weights = None
        if self._weights is None:
            sizes = ModelWeights(job, model, model.transformer_blocks, "stream", self._dtype)
            mode = choose_mode(job, sizes.blocks.block_bytes, sum(sizes.rest.block_bytes) + working_bytes)
            self._weights = ModelWeights(job, model, model.transformer_blocks, mode, self._dtype)
            self._planned_bytes = working_bytes
        return self._weights
