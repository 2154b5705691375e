"""MAGI-2 from prompt to video. Noise, guidance and the solver stay here, so a seed means the same on any workers."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ...parallel.files import FileRef
from ...workers.caller.config import ParallelConfig
from ..finite import require_finite, require_finite_step, sound_if_finite
from ..pipeline import Latents, Progress, Prompt, Settings, Tier, Video, no_progress
from .audio import SAMPLE_RATE, load_audio_decoder, resample
from .budget import check_decoder, check_transformer
from .clip import TIERS, TRAINED_FRAMES, audio_length, grid_for, preview_settings, refiner_settings
from .config import PreviewConfig, RefinerConfig, read_config
from .denoisers import map_transformer
from .image import fit_image, load_image_encoder
from .latents import PIXELS_PER_CELL
from .prompts import DEFAULT_NEGATIVE_PROMPT, format_prompt, left_out_of
from .sampler import Predict, add_noise, denoise, upsample
from .split import Conditioning
from .text import load_text_model, require_tokenizer
from .turbo import load_turbo
from .workers import Workers

logger = logging.getLogger("splitreel")

# Stands in for the prompt when memory is checked before it has been encoded.
_TYPICAL_TEXT_TOKENS = 512


class Magi2Pipeline:
    """The `Pipeline` for a MAGI-2 folder. Making one checks every file's tensors, and reads none of their data."""

    family = "MAGI-2"
    tiers: Mapping[str, Tier] = TIERS

    def __init__(self, folder: FileRef) -> None:
        path = Path(folder["path"])
        self._folder, self._config = folder, read_config(path)
        map_transformer(path, self._config.preview)
        map_transformer(path, self._config.refiner)
        self._turbo = load_turbo(path / "turbo_vae").config
        load_audio_decoder(path / "stable-audio-open-1.0")
        load_image_encoder(path / "vae")
        require_tokenizer(path / "text_encoder")
        load_text_model(path / "text_encoder", self._config.preview.text_channels)
        self._workers = Workers(folder, self._config, ParallelConfig("0" if torch.cuda.is_available() else "cpu:1"))

    def on(self, parallel_config: ParallelConfig) -> Magi2Pipeline:
        placed = copy.copy(self)
        placed._workers = Workers(self._folder, self._config, parallel_config)
        return placed

    def check(self, settings: Settings, refine: Settings | None = None, decoder: str = "auto") -> None:
        _require_decoder(decoder)
        settings = preview_settings(settings, self._config.sampling)
        second = refine and refiner_settings(refine, settings, self._config.sampling)
        self._check_preview(settings, _TYPICAL_TEXT_TOKENS, _reference_pixels(settings))
        if second:
            self._check_refiner(second, _TYPICAL_TEXT_TOKENS)

    def check_prompt(self, text: str) -> None:
        format_prompt(text)

    def encode(self, text: str, negative: str | None = None) -> Prompt:
        negative = DEFAULT_NEGATIVE_PROMPT if negative is None else negative
        wordings = [format_prompt(text), format_prompt(text, with_image=True), format_prompt(negative)]
        for warning in filter(None, (left_out_of(text), left_out_of(negative))):
            logger.warning("%s", warning)
        plain, with_image, against = self._workers.encode_texts(wordings)
        features = {
            "text": plain["features"],
            "image_text": with_image["features"],
            "image_marker": with_image["marker"],
            "negative": against["features"],
        }
        for each in (plain, with_image, against):
            require_finite(each["features"], "Encoding the prompt", "text_encoder")
        return Prompt(self.family, text, negative, features)

    def sample(self, prompt: Prompt, settings: Settings, progress: Progress = no_progress) -> Latents:
        settings = preview_settings(settings, self._config.sampling)
        texts, pixels = self._texts(prompt, settings), _reference_pixels(settings)
        self._check_preview(settings, max(map(len, texts)), pixels)
        if settings.frames != TRAINED_FRAMES:
            logger.warning("MAGI-2 was made for 125 frames (10 s); %d frames may look worse.", settings.frames)
        conditioning: Conditioning = {"texts": texts, "images": [], "markers": []}
        if pixels is not None:
            conditioning["images"].append(self._workers.encode_image(pixels)[0])
            require_finite(conditioning["images"][0], "Encoding the image", "vae")
            if warning := left_out_of(prompt.text, with_image=True):
                logger.warning("%s", warning)
            conditioning["markers"].append(prompt.features["image_marker"])
        generator, preview = torch.Generator().manual_seed(settings.seed), self._config.preview
        shapes = (preview.video_channels, *grid_for(settings)), (audio_length(settings), preview.audio_channels)
        noise = [torch.randn(1, *shape, generator=generator) for shape in shapes]
        predict = partial(self._workers.predict_preview, conditioning)
        video, audio = _run("preview", predict, noise, settings, self._config.sampling.shift, progress)
        return Latents(video, audio, prompt, settings, generator.get_state())

    def refine(self, latents: Latents, settings: Settings, progress: Progress = no_progress) -> Latents:
        self._require_own(latents.prompt)
        sampling = self._config.sampling
        settings = refiner_settings(settings, latents.settings, sampling)
        texts = self._texts(latents.prompt, settings)
        self._check_refiner(settings, max(map(len, texts)))
        generator, enlarged = latents.generator(), upsample(latents.video, *grid_for(settings)[1:])
        start = add_noise(enlarged, torch.randn(enlarged.shape, generator=generator), sampling.noise_index)
        predict = partial(self._workers.predict_refiner, texts)
        (video,) = _run("refiner", predict, [start], settings, sampling.refiner_shift, progress)
        return replace(latents, video=video, settings=settings, generator_state=generator.get_state())

    def decode(self, latents: Latents, decoder: str = "auto", progress: Progress = no_progress) -> Video:
        self._require_own(latents.prompt)
        _require_decoder(decoder)
        settings = latents.settings
        assert settings.frames and settings.height and settings.width and settings.frame_rate
        assert latents.audio is not None
        frames, done = torch.empty(settings.frames, settings.height, settings.width, 3), 0
        with closing(self._workers.decode_video(latents.video)) as runs:
            for run in runs:
                require_finite(run, "Decoding", "turbo_vae")
                # The official code truncates to bytes; values on that grid survive any later rounding.
                target = frames[done : done + run.shape[2]].copy_(run[0].permute(1, 2, 3, 0))
                target.mul_(0.5).add_(0.5).clamp_(0, 1).mul_(255).floor_().div_(255)
                done += len(target)
                progress(done, len(frames))
        sound = sound_if_finite(self._workers.decode_audio(latents.audio), "stable-audio-open-1.0/")
        return Video(frames, settings.frame_rate, None if sound is None else resample(sound).clamp_(-1, 1), SAMPLE_RATE)

    def _require_own(self, prompt: Prompt) -> None:
        if prompt.family != self.family:
            raise ValueError(f"This input was made by {prompt.family}. Encode and sample with the MAGI-2 pipeline.")

    def _texts(self, prompt: Prompt, settings: Settings) -> list[Tensor]:
        """The text of each guidance branch."""
        self._require_own(prompt)
        texts = [prompt.features["text" if settings.image is None else "image_text"], prompt.features["negative"]]
        return texts[: _branches(settings)]

    def _check_preview(self, settings: Settings, text_tokens: int, pixels: Tensor | None) -> None:
        image_tokens = 0 if pixels is None else math.prod(pixels.shape[3:]) // PIXELS_PER_CELL**2 + 1
        others = [text_tokens + audio_length(settings) + image_tokens] * _branches(settings)
        self._check_memory(self._config.preview, settings, others)

    def _check_refiner(self, settings: Settings, text_tokens: int) -> None:
        self._check_memory(self._config.refiner, settings, [text_tokens] * _branches(settings))

    def _check_memory(self, config: PreviewConfig | RefinerConfig, settings: Settings, other_tokens: list[int]) -> None:
        site, grid = self._workers.profile(), grid_for(settings)
        check_transformer(config, grid, other_tokens, site)
        check_decoder(self._turbo, grid, site)


def _require_decoder(decoder: str) -> None:
    if decoder not in ("auto", "conv"):
        raise ValueError(f'MAGI-2 has no "{decoder}" decoder. Use auto or conv, which both mean its turbo VAE.')


def _scales(settings: Settings) -> list[float]:
    """One for each latent that the stage denoises."""
    return [scale for scale in (settings.guidance, settings.audio_guidance) if scale is not None]


def _branches(settings: Settings) -> int:
    return 1 if all(scale == 1 for scale in _scales(settings)) else 2


def _reference_pixels(settings: Settings) -> Tensor | None:
    if settings.image is None:
        return None
    assert settings.width and settings.height
    image = Image.fromarray(settings.image.clamp(0, 1).mul(255).round().to(torch.uint8).numpy())
    return fit_image(image, settings.width, settings.height)


def _run(
    part: str, predict: Predict, latents: Sequence[Tensor], settings: Settings, shift: float, progress: Progress
) -> Sequence[Tensor]:
    assert settings.steps
    progress(0, settings.steps)
    for done, step in enumerate(denoise(predict, latents, _scales(settings), settings.steps, shift), 1):
        latents = step.latents
        require_finite_step(
            latents[0], done, part
        )  # bad sound spreads to the picture in the next step, if there is one
        progress(done, settings.steps)
    return latents
