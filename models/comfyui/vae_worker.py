"""The decoder of a stock LTX VAE on a worker. ComfyUI can be imported only once `host.enter` has run."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ...parallel.decode.workspace import shrunk
from ...parallel.hooks import replaced
from ...parallel.packet import to_device
from ...workers.worker.context import Job
from ..decode.driver import Part, serve_pieces, taking_part
from ..decode.runner import DecoderResident
from . import host, loaders, vae


class Decoder(DecoderResident):
    @classmethod
    def import_libraries(cls, job: Job, source: dict[str, Any]) -> None:
        host.enter(job, source["comfyui"])

    def __init__(self, job: Job, origin: dict[str, Any]) -> None:
        import comfy.model_management

        from .mapping import mapping_files

        load = torch.nn.Module.load_state_dict

        def load_mapped(module: torch.nn.Module, weights: dict[str, Any], strict: bool = True, **_: Any) -> Any:
            return load(module, weights, strict, assign=True)

        # Keep the file's own tensors where ComfyUI would copy them, and use the caller's dtype on every device.
        with (
            mapping_files(),
            replaced(torch.nn.Module, "load_state_dict", load_mapped),
            replaced(comfy.model_management, "vae_dtype", lambda *_, **__: origin["dtype"]),
        ):
            self.hold(job, loaders.reload(job, origin).model.decoder, origin["dtype"])

    def decode(self, job: Job, plan: dict[str, Any]) -> None:
        if team_job := taking_part(job, plan):
            self._decode(team_job, plan)

    def _decode(self, job: Job, plan: dict[str, Any]) -> None:
        self.arrive(job, plan["working_bytes"])
        decoder, layers = self.decoder, vae.layers_of(self.decoder)
        in_chunks = plan["shared"] and not vae.is_diffusion(decoder)
        chunk_bytes = self._chunk_bytes(job) if in_chunks else 0

        def decode_part(part: Part) -> torch.Tensor:
            options = to_device(part.options, job.device)
            if in_chunks:
                return vae.decode_share(decoder, layers, part, options, chunk_bytes)
            with shrunk(part.shares.load, (inspect.getmodule(decoder), "MLP_TOKEN_CHUNK")):
                return decoder(part.volume, **options)

        serve_pieces(job, layers, plan, decode_part)

    def _chunk_bytes(self, job: Job) -> int:
        """ComfyUI's choice for the smallest of the workers' devices."""
        from comfy.ldm.lightricks.vae.causal_video_autoencoder import get_max_chunk_size

        return int(min(size for (size,) in job.group.share_numbers(get_max_chunk_size(job.device))))
