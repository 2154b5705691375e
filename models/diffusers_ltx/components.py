"""The caller's weightless handles on one LTX folder's components. Workers keep a model while its handle lives."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput

from ...parallel.files import FileRef, child
from ...workers.caller.config import ParallelConfig
from ...workers.caller.model_handle import ModelHandle
from ..finite import require_finite
from ..pipeline import Lora, Progress
from .decode import decode_on_workers
from .folder import count_parameters, load_hollow
from .transformer import RemoteTransformer

logger = logging.getLogger("splitreel")

# The most that a small part is given of a GPU: a streamed text encoder's embeddings, two layers and hidden states.
_MOST_ROOM = 8 * 10**9


class _Connectors(torch.nn.Module):
    """Stands in for LTX-2's connectors, which `encode_texts` has already run. It parts the video's from the audio's."""

    device = torch.device("cpu")

    def __init__(self, video_width: int) -> None:
        super().__init__()
        self._width = video_width

    def forward(self, embeddings: torch.Tensor, mask: torch.Tensor, **_: Any) -> tuple[torch.Tensor, ...]:
        return embeddings[..., : self._width].contiguous(), embeddings[..., self._width :].contiguous(), mask


class Components:
    def __init__(self, parallel_config: ParallelConfig, folder: FileRef, dtype: torch.dtype) -> None:
        self._parallel_config, self._folder, self.dtype = parallel_config, folder, dtype
        self._path = Path(folder["path"])
        self._small = ModelHandle(
            parallel_config, "models.diffusers_ltx.small_parts:SmallParts", {"folder": folder, "dtype": dtype}, 0
        )
        self._decoders: dict[str, tuple[Any, Any]] = {}
        self.transformer = RemoteTransformer(parallel_config, child(folder, "transformer"), dtype)

    @cached_property
    def vae(self) -> Any:
        """For a pipeline to encode images with, and to read statistics from."""
        vae, small, room = load_hollow(self._path / "vae", self.dtype), self._small, self._room("vae")

        def encode(pixels: torch.Tensor) -> AutoencoderKLOutput:  # holds no `self`, so that handles go without a cycle
            posterior = small.call("encode_image", {"room": room, "pixels": pixels}, working_bytes=room)[0]
            require_finite(posterior, "Encoding the image", "vae")
            return AutoencoderKLOutput(DiagonalGaussianDistribution(posterior))

        vae.encode = encode
        return vae

    @cached_property
    def audio_vae(self) -> Any:
        return load_hollow(self._path / "audio_vae", self.dtype)

    @cached_property
    def connectors(self) -> _Connectors:
        config = self.transformer.config
        return _Connectors(config.caption_channels if config.use_prompt_embeddings else config.cross_attention_dim)

    def encode_texts(self, texts: list[str], loras: Sequence[Lora] = ()) -> dict[str, torch.Tensor]:
        files = [(lora.file, lora.strength) for lora in loras]
        features = self._run_small("encode_texts", "text_encoder", texts=texts, loras=files)
        require_finite(features["embeddings"], "Encoding the prompt", "text_encoder/ or connectors", loras)
        for text, full in zip(texts, features.pop("full"), strict=True):
            if full:
                limit = features["mask"].shape[1]
                logger.warning("The model reads only %d tokens of the prompt that starts %r.", limit, text[:40])
        # Copies, because each message's memory holds a file descriptor, and a graph may keep many prompts.
        return {name: tensor.clone() for name, tensor in features.items()}

    def upsample(self, latents: torch.Tensor) -> torch.Tensor:
        enlarged: torch.Tensor = self._run_small("upsample", "latent_upsampler", latents=latents)
        require_finite(enlarged, "Upsampling", "latent_upsampler")
        return enlarged

    def decode_audio(self, latents: torch.Tensor) -> tuple[torch.Tensor, int]:
        waveform, sample_rate = self._run_small("decode_audio", "vocoder", latents=latents)
        return waveform.clone(), sample_rate

    def decode_video(self, part: str, progress: Progress, latents: torch.Tensor, **options: Any) -> torch.Tensor:
        """[batch, 3, frames, height, width] in -1..1, from the "vae" or the "diffusion_decoder"."""
        if part not in self._decoders:
            model = self.vae if part == "vae" else load_hollow(self._path / part, self.dtype)
            self._decoders[part] = model, decode_on_workers(model, self._parallel_config, child(self._folder, part))
        model, decoding = self._decoders[part]
        decoding.progress = progress
        pixels: torch.Tensor = model.decode(latents.to(self.dtype), **options).sample
        require_finite(pixels, "Decoding", part)
        return pixels

    def _run_small(self, method: str, part: str, **arguments: Any) -> Any:
        room = self._room(part)
        return self._small.call(method, {"room": room, **arguments}, working_bytes=room)[0]

    def _room(self, part: str) -> int:
        return min(_MOST_ROOM, 4 * count_parameters(self._path / part) * self.dtype.itemsize)
