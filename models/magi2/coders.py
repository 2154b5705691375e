"""The encoders and decoders on a worker. Each runs once a video, so it is on the device only while it runs.

diffusers and transformers are imported by the rank that needs them, which spares the others several seconds.
"""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ...parallel.files import FileRef
from ...parallel.weights.inventory import ModelWeights
from ...workers.worker.context import Job, Resident
from ..decode.tiles import run_tiles
from ..runner import streamed
from .config import read_config
from .footprint import ENCODER_BYTES, compute_dtype, decoder_footprint
from .latents import grid_of, unwhiten
from .plans import capacity_of
from .turbo import load_turbo, plan_windows


class CodersResident(Resident):
    def __init__(self, job: Job, source: FileRef) -> None:
        self._folder = job.locate(source)

    def survey(self, job: Job) -> dict[str, Any]:
        """What the caller needs in order to tell whether a job can fit."""
        return {"device": str(job.device), "capacity": capacity_of(job), "machine": asdict(job.machine)}

    def encode_texts(self, job: Job, texts: list[str]) -> list[dict[str, Any]] | None:
        """For each text its `features`, the feature of its image `marker`, and its `length` before any cut."""
        if not _takes_over(job):
            return None
        from .text import encode_tokens, load_text_model, load_tokenizer, tokenize

        folder, dtype = self._folder / "text_encoder", compute_dtype(job.device)
        tokenizer = load_tokenizer(folder)
        tokens = [tokenize(tokenizer, text) for text in texts]
        model = load_text_model(folder, read_config(self._folder).preview.text_channels)
        with streamed(job, ModelWeights(model.layers, list(model.layers), dtype_of=lambda name, stored: dtype)):
            encoded = encode_tokens(model, [ids for ids, _, _ in tokens], job.device, dtype)
        return [
            {"features": rows, "marker": rows[marked].mean(0) if marked else rows.new_zeros(rows.shape[1]), "length": n}
            for rows, (_, marked, n) in zip(encoded, tokens, strict=True)
        ]

    def encode_image(self, job: Job, pixels: Tensor) -> Tensor | None:
        if not _takes_over(job):
            return None
        from .image import encode_image, load_image_encoder

        return encode_image(load_image_encoder(self._folder / "vae").to(job.device).float(), pixels.to(job.device))

    def decode_audio(self, job: Job, audio: Tensor) -> Tensor | None:
        if not _takes_over(job):
            return None
        from .audio import load_audio_decoder

        decoder = load_audio_decoder(self._folder / "stable-audio-open-1.0").to(job.device, torch.float32)
        return decoder(audio.to(job.device).transpose(1, 2))[0]

    def decode_video(self, job: Job, video: Tensor) -> None:
        """Emits the kept frames of each window, from whichever rank decoded it."""
        dtype, decoder = compute_dtype(job.device), load_turbo(self._folder / "turbo_vae")
        job.make_room(decoder_footprint(decoder.config, grid_of(video), job.device).working)
        last = video.shape[2] - 1
        windows = plan_windows(decoder.config, last + 1)

        def decode(index: int) -> Tensor:
            window = windows[index]
            latent = unwhiten(video[:, :, [min(frame, last) for frame in window.latents]]).to(job.device, dtype)
            return decoder.to(job.device, dtype)(latent, first_window=index == 0)[:, :, window.keep]

        run_tiles(job, [len(window.latents) for window in windows], decode)


def _takes_over(job: Job) -> bool:
    """Work that is not split falls to rank 0, whose other models make room for it."""
    job.idle = job.group.rank != 0
    if not job.idle:
        job.make_room(ENCODER_BYTES)
    return not job.idle
