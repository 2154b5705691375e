"""The components that run once per video, on the first worker: text, the image encoder, the upsampler and sound.

Each is mapped from its files for one call and leaves the device with it, so all take turns with the transformer.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from ...parallel.files import FileRef, child
from ...workers.worker.context import ModelRunner, WorkerContext, on_first_rank
from ..runner import streamed


class SmallParts(ModelRunner):
    """Imports are inside the methods, so that the other ranks never pay for transformers."""

    def __init__(self, ctx: WorkerContext, source: dict[str, Any]) -> None:
        self._folder: FileRef = source["folder"]
        self._dtype: torch.dtype = source["dtype"]

    @on_first_rank
    def encode_texts(
        self, ctx: WorkerContext, room: int, texts: list[str], loras: Sequence[tuple[FileRef, float]]
    ) -> dict[str, torch.Tensor]:
        """One row per text. LTX-2's rows are the connectors' output, video channels then audio: 30 times smaller."""
        from .lora import apply_loras
        from .text import load_text_pipeline

        pipe, layers = load_text_pipeline(self._locate(ctx, "text_encoder"), self._locate(ctx, "tokenizer"))
        with self._streamed(ctx, pipe.text_encoder, layers, room):
            hidden, mask, _, _ = pipe.encode_prompt(
                texts, do_classifier_free_guidance=False, device=ctx.device, dtype=self._dtype
            )
        full = mask.all(1).tolist()
        has_connectors = "connectors" in pipe.config
        del pipe, layers
        if has_connectors:
            connectors = self._load(ctx, "connectors")
            apply_loras(ctx, connectors, "connectors", loras)
            blocks = [*connectors.video_connector.transformer_blocks, *connectors.audio_connector.transformer_blocks]
            with self._streamed(ctx, connectors, blocks, room):
                video, audio, mask = connectors(hidden, mask, padding_side="left")
            hidden = torch.cat([video, audio], -1)
        return {"embeddings": hidden, "mask": mask, "full": torch.tensor(full)}

    @on_first_rank
    def encode_image(self, ctx: WorkerContext, room: int, pixels: torch.Tensor) -> torch.Tensor:
        """The parameters of the VAE's posterior."""
        ctx.make_room(room)
        vae = self._load(ctx, "vae")
        vae.encoder.to(ctx.device, self._dtype)
        return vae.encode(pixels.to(ctx.device, self._dtype)).latent_dist.parameters

    @on_first_rank
    def upsample(self, ctx: WorkerContext, room: int, latents: torch.Tensor) -> torch.Tensor:
        ctx.make_room(room)
        return self._load(ctx, "latent_upsampler").to(ctx.device, self._dtype)(latents.to(ctx.device, self._dtype))

    @on_first_rank
    def decode_audio(self, ctx: WorkerContext, room: int, latents: torch.Tensor) -> tuple[torch.Tensor, int]:
        """The waveform and its sample rate. In float32: these are small, and bfloat16 has only 8 bits of amplitude."""
        ctx.make_room(room)
        vae, vocoder = (self._load(ctx, name).to(ctx.device).float() for name in ("audio_vae", "vocoder"))
        return vocoder(vae.decode(latents.to(ctx.device).float()).sample)[0], vocoder.config.output_sampling_rate

    def _streamed(self, ctx: WorkerContext, model: Any, blocks: list[Any], room: int) -> AbstractContextManager[None]:
        from .folder import weights_of

        return streamed(ctx, weights_of(model, blocks, self._dtype), room)

    def _locate(self, ctx: WorkerContext, name: str) -> Path:
        return ctx.locate(child(self._folder, name))

    def _load(self, ctx: WorkerContext, name: str) -> Any:
        from .folder import load_mapped

        return load_mapped(self._locate(ctx, name))
