"""The decoder of a stock LTX VAE on a worker. ComfyUI can be imported only once `host.enter` has run."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ...parallel.decode.workspace import shrunk
from ...parallel.hooks import replaced
from ...parallel.packet import to_device
from ...workers.worker.context import WorkerContext
from ..decode.driver import Shard, serve_tiles, taking_part
from ..decode.runner import DecoderRunner
from . import host, loaders, vae


class Decoder(DecoderRunner):
    @classmethod
    def import_libraries(cls, ctx: WorkerContext, source: dict[str, Any]) -> None:
        host.enter(ctx, source["comfyui"])

    def __init__(self, ctx: WorkerContext, origin: dict[str, Any]) -> None:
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
            self.hold(ctx, loaders.reload(ctx, origin).model.decoder, origin["dtype"])

    def decode(self, ctx: WorkerContext, plan: dict[str, Any]) -> None:
        if narrowed := taking_part(ctx, plan):
            self._decode(narrowed, plan)

    def _decode(self, ctx: WorkerContext, plan: dict[str, Any]) -> None:
        self.arrive(ctx, plan["working_bytes"])
        decoder, layers = self.decoder, vae.layers_of(self.decoder)
        in_chunks = plan["shared"] and not vae.is_diffusion(decoder)
        chunk_bytes = self._chunk_bytes(ctx) if in_chunks else 0

        def decode_shard(shard: Shard) -> torch.Tensor:
            options = to_device(shard.options, ctx.device)
            if in_chunks:
                return vae.decode_share(decoder, layers, shard, options, chunk_bytes)
            with shrunk(shard.shares.load, (inspect.getmodule(decoder), "MLP_TOKEN_CHUNK")):
                return decoder(shard.volume, **options)

        serve_tiles(ctx, layers, plan, decode_shard)

    def _chunk_bytes(self, ctx: WorkerContext) -> int:
        """ComfyUI's choice for the smallest of the workers' devices."""
        from comfy.ldm.lightricks.vae.causal_video_autoencoder import get_max_chunk_size

        return int(min(size for (size,) in ctx.group.share_numbers(get_max_chunk_size(ctx.device))))
