"""The encoders and decoders on a worker. Each runs once a video, so it is on the device only while it runs.

diffusers and transformers are imported by the rank that needs them, which spares the others several seconds.
"""

from typing import Any

import torch
from torch import Tensor

from ...parallel.decode.schedule import assign, unequal_speeds
from ...parallel.files import FileRef
from ...parallel.weights.inventory import ModelWeights
from ...workers.worker.context import ModelRunner, WorkerContext, on_first_rank
from ..decode.runner import run_tiles
from ..runner import streamed
from .budget import ENCODER_BYTES, capacity_of, compute_dtype, decoder_footprint
from .config import read_config
from .latents import grid_of, unwhiten
from .turbo import load_turbo, plan_windows


class CodersRunner(ModelRunner):
    def __init__(self, ctx: WorkerContext, source: FileRef) -> None:
        self._folder = ctx.locate(source)

    def profile(self, ctx: WorkerContext) -> dict[str, Any]:
        """What the caller needs in order to tell whether a job can fit."""
        return {"device": str(ctx.device), "capacity": capacity_of(ctx), "topology": ctx.topology}

    @on_first_rank
    def encode_texts(self, ctx: WorkerContext, texts: list[str]) -> list[dict[str, Any]]:
        """For each text its `features`, the feature of its image `marker`, and its `length` before any cut."""
        from .text import encode_tokens, load_text_model, load_tokenizer, tokenize

        ctx.make_room(ENCODER_BYTES)
        folder, dtype = self._folder / "text_encoder", compute_dtype(ctx.device)
        tokenizer = load_tokenizer(folder)
        tokens = [tokenize(tokenizer, text) for text in texts]
        model = load_text_model(folder, read_config(self._folder).preview.text_channels)
        with streamed(ctx, ModelWeights(model.layers, list(model.layers), dtype_of=lambda name, stored: dtype)):
            encoded = encode_tokens(model, [ids for ids, _, _ in tokens], ctx.device, dtype)
        return [
            {"features": rows, "marker": rows[marked].mean(0) if marked else rows.new_zeros(rows.shape[1]), "length": n}
            for rows, (_, marked, n) in zip(encoded, tokens, strict=True)
        ]

    @on_first_rank
    def encode_image(self, ctx: WorkerContext, pixels: Tensor) -> Tensor:
        from .image import encode_image, load_image_encoder

        ctx.make_room(ENCODER_BYTES)
        return encode_image(load_image_encoder(self._folder / "vae").to(ctx.device).float(), pixels.to(ctx.device))

    @on_first_rank
    def decode_audio(self, ctx: WorkerContext, audio: Tensor) -> Tensor:
        from .audio import load_audio_decoder

        ctx.make_room(ENCODER_BYTES)
        decoder = load_audio_decoder(self._folder / "stable-audio-open-1.0").to(ctx.device, torch.float32)
        return decoder(audio.to(ctx.device).transpose(1, 2))[0]

    def decode_video(self, ctx: WorkerContext, video: Tensor) -> None:
        """Emits the kept frames of each window, from whichever rank decoded it."""
        dtype, decoder = compute_dtype(ctx.device), load_turbo(self._folder / "turbo_vae")
        ctx.make_room(decoder_footprint(decoder.config, grid_of(video), ctx.device).working)
        last = video.shape[2] - 1
        windows = plan_windows(decoder.config, last + 1)

        def decode(index: int) -> Tensor:
            window = windows[index]
            latent = unwhiten(video[:, :, [min(frame, last) for frame in window.latents]]).to(ctx.device, dtype)
            return decoder.to(ctx.device, dtype)(latent, first_window=index == 0)[:, :, window.keep]

        speeds = unequal_speeds(ctx.topology) if ctx.layout == "auto" else ()
        run_tiles(ctx, assign([len(window.latents) for window in windows], ctx.group.size, speeds), decode)
