"""LTX in diffusers format behind the pipeline protocol.

diffusers' own pipelines and schedulers do the sampling, on the caller's CPU, with stand-ins for every component that
has weights.
"""

from __future__ import annotations

import copy
import logging
import types
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.pipelines.ltx2.utils import DEFAULT_NEGATIVE_PROMPT, resolve_default_image_crf

from ...parallel.files import FileRef
from ...workers.caller.config import ParallelConfig
from ..finite import require_finite_step, sound_if_finite
from ..limits import check_text
from ..pipeline import Latents, Lora, Progress, Prompt, Settings, Tier, Video, no_progress
from . import recipe
from .components import Components
from .folder import check_tokenizer, detect_family, read_config, read_schedule, required_parts, weight_files
from .lora_names import parts_changed_by

logger = logging.getLogger("splitreel")

_VIDEO_NEGATIVE = "low quality, blurred, warped shapes, flicker, jerky motion"
# For decoders that take a timestep, such as LTX-Video 0.9.5's: the values that Lightricks recommends.
DECODE_TIMESTEP = 0.05
DECODE_NOISE = 0.025


class LtxPipeline:
    def __init__(
        self, folder: FileRef, parallel_config: ParallelConfig | None = None, dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` defaults to bfloat16 on GPUs and float32 on CPUs."""
        self._folder, self._parallel_config, self._dtype = folder, parallel_config, dtype
        path = self._path = Path(folder["path"])
        self.family = detect_family(path)
        self._has_sound = self.family != "LTX-Video"
        self._has_diffusion_decoder = (path / "diffusion_decoder").is_dir()
        for part in required_parts(self.family) + ["diffusion_decoder"] * self._has_diffusion_decoder:
            weight_files(path / part)
        check_tokenizer(path / "tokenizer")
        self._schedule = read_schedule(path / "scheduler")
        self._recipe = recipe.for_model(self.family, self._schedule)

    @property
    def tiers(self) -> Mapping[str, Tier]:
        return {}

    def on(self, parallel_config: ParallelConfig) -> LtxPipeline:
        placed = copy.copy(self)
        placed._parallel_config = parallel_config
        vars(placed).pop("components", None)
        return placed

    @cached_property
    def components(self) -> Components:
        parallel_config = self._parallel_config or ParallelConfig("0" if torch.cuda.is_available() else "cpu:1")
        dtype = self._dtype or (torch.bfloat16 if parallel_config.device_set().gpus else torch.float32)
        return Components(parallel_config, self._folder, dtype)

    def check(self, settings: Settings, refine: Settings | None = None, decoder: str = "auto") -> None:
        last = self._resolve(settings)
        if refine is not None:
            last = self._resolve_second(last, refine)
        if decoder != "auto":
            self._choose_decoder(decoder, last)

    def check_prompt(self, text: str) -> None:
        check_text(text)

    def encode(self, text: str, negative: str | None = None) -> Prompt:
        if negative is None:
            negative = DEFAULT_NEGATIVE_PROMPT if self._has_sound else _VIDEO_NEGATIVE
        check_text(text)
        check_text(negative)
        return Prompt(self.family, text, negative, self.components.encode_texts([text, negative]))

    def sample(self, prompt: Prompt, settings: Settings, progress: Progress = no_progress) -> Latents:
        settings = self._resolve(settings)
        self._check_origin(prompt)
        arguments = self._recipe.arguments(settings)
        if settings.image is not None:
            arguments["image"] = recipe.first_frame(settings.image, arguments["width"], arguments["height"])
            if self._has_sound:  # the pipeline would ask its text encoder which generation of LTX this is
                config = types.SimpleNamespace(**read_config(self._path / "text_encoder"))
                arguments["image_crf"] = resolve_default_image_crf(types.SimpleNamespace(config=config))
        generator = torch.Generator().manual_seed(settings.seed)
        return self._denoise(prompt, settings, self._schedule, arguments, generator, progress)

    def refine(self, latents: Latents, settings: Settings, progress: Progress = no_progress) -> Latents:
        self._check_origin(latents.prompt)
        settings = self._resolve_second(latents.settings, settings)
        if not self._recipe.sigmas and not settings.loras:
            logger.warning(
                "%s is not distilled, so its second stage needs the model's distilled LoRA.", self._path.name
            )
        arguments = recipe.second_stage(self.family).arguments(settings)
        arguments |= {
            "latents": self.components.upsample(latents.video),
            "audio_latents": latents.audio,
            "noise_scale": arguments["sigmas"][0],
        }
        schedule = self._schedule | {"use_dynamic_shifting": False, "shift_terminal": None}
        return self._denoise(latents.prompt, settings, schedule, arguments, latents.generator(), progress)

    def decode(self, latents: Latents, decoder: str = "auto", progress: Progress = no_progress) -> Video:
        self._check_origin(latents.prompt)
        video, generator = latents.video, latents.generator()
        if self._choose_decoder(decoder, latents.settings) == "diffusion":
            pixels = self.components.decode_video("diffusion_decoder", progress, video, generator=generator)
        else:
            timestep = None
            if self.components.vae.config.timestep_conditioning:
                noise = torch.randn(video.shape, generator=generator)
                video = video.lerp(self._denormalised(noise) if self._has_sound else noise, DECODE_NOISE)
                timestep = torch.tensor([DECODE_TIMESTEP], dtype=self.components.dtype)
            pixels = self.components.decode_video("vae", progress, video, temb=timestep)
        # One pass from [3, frames, height, width] in -1..1, as a video can be several gigabytes.
        frames = (
            pixels[0].permute(1, 2, 3, 0).to("cpu", torch.float32, memory_format=torch.contiguous_format, copy=True)
        )
        sound, sample_rate = None, 0
        if latents.audio is not None:
            waveform, sample_rate = self.components.decode_audio(latents.audio)
            sound = sound_if_finite(waveform, "audio_vae/ or vocoder/")
        assert latents.settings.frame_rate is not None
        return Video(frames.mul_(0.5).add_(0.5).clamp_(0, 1), latents.settings.frame_rate, sound, sample_rate)

    def _resolve(self, settings: Settings) -> Settings:
        if (on_text := _loras_for("connectors", settings)) and not self._has_sound:
            name = Path(on_text[0].file["path"]).name
            raise ValueError(
                f"{name} was made for LTX-2, whose text connectors it changes. Choose a LoRA for LTX-Video."
            )
        if settings.steps == 1 and self._schedule.get("shift_terminal"):
            raise ValueError("steps is 1, but this model's schedule has a fixed first and last step. Use 2 or more.")
        return self._recipe.resolve(settings)

    def _resolve_second(self, first: Settings, second: Settings) -> Settings:
        if not self._has_sound or not (self._path / "latent_upsampler").is_dir():
            raise ValueError(
                f"{self._path.name} cannot refine: that needs LTX-2 with a latent_upsampler. Leave the stage out."
            )
        weight_files(self._path / "latent_upsampler")
        _loras_for("transformer", second)
        upsampler = read_config(self._path / "latent_upsampler")
        scale = upsampler.get("rational_spatial_scale", 2) if upsampler.get("use_rational_resampler", True) else 2
        if scale != 2 or upsampler.get("temporal_upsample"):
            raise ValueError(
                f"{self._path / 'latent_upsampler'} is not the x2 spatial upsampler, which refining needs."
            )
        assert first.width and first.height
        fixed = {
            "width": 2 * first.width,
            "height": 2 * first.height,
            "frames": first.frames,
            "frame_rate": first.frame_rate,
        }
        for name, value in fixed.items():
            if getattr(second, name) not in (None, value):
                raise ValueError(
                    f"{name} is {getattr(second, name)}, but LTX-2 refines to twice the size. Use {value}."
                )
        return recipe.SECOND_STAGE.resolve(replace(second, seed=first.seed, image=first.image, **fixed))  # type: ignore[arg-type]

    def _check_origin(self, prompt: Prompt) -> None:
        if prompt.family != self.family:
            raise ValueError(f"This input was made by {prompt.family}, not {self.family}. Use one pipeline throughout.")

    def _choose_decoder(self, decoder: str, settings: Settings) -> str:
        if decoder == "conv" or (decoder == "auto" and not self._has_diffusion_decoder):
            return "conv"
        if decoder not in ("auto", "diffusion") or not self._has_diffusion_decoder:
            raise ValueError(f'{self._path.name} has no "{decoder}" decoder. Use auto or conv.')
        # Its attention windows must fit: the first stage's in the latent, and the last stage's in the frames.
        config = read_config(self._path / "diffusion_decoder")
        _, rows, columns = config["decoder_stage_kernels"][0]
        frames = recipe.frames_from(config["decoder_stage5_kernel"][0])
        assert settings.width and settings.height and settings.frames
        if settings.height >= 32 * rows and settings.width >= 32 * columns and settings.frames >= frames:
            return "diffusion"
        limit = f"The diffusion decoder needs at least {32 * columns}x{32 * rows} pixels and {frames} frames"
        if decoder == "diffusion":
            raise ValueError(f"{limit}. Sample a larger video, or use the conv decoder.")
        logger.warning("%s, so the conv decoder is used.", limit)
        return "conv"

    def _denoise(
        self,
        prompt: Prompt,
        settings: Settings,
        schedule: dict[str, Any],
        arguments: dict[str, Any],
        generator: torch.Generator,
        progress: Progress,
    ) -> Latents:
        features = prompt.features
        if changes := _loras_for("connectors", settings):
            features = self.components.encode_texts([prompt.text, prompt.negative], changes)
        pipe = self._assemble(schedule, settings.image is not None)
        pipe.transformer.loras = _loras_for("transformer", settings)
        steps = arguments["num_inference_steps"]

        def after_step(_pipe: Any, index: int, _timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            require_finite_step(tensors["latents"], index + 1, "transformer", pipe.transformer.loras)
            progress(index + 1, steps)
            return tensors

        progress(0, steps)
        output = pipe(
            **arguments,
            prompt_embeds=features["embeddings"][:1],
            prompt_attention_mask=features["mask"][:1],
            negative_prompt_embeds=features["embeddings"][1:],
            negative_prompt_attention_mask=features["mask"][1:],
            generator=generator,
            callback_on_step_end=after_step,
            output_type="latent",
        )
        if self._has_sound:
            return Latents(output.frames, output.audio, prompt, settings, generator.get_state())
        # LTX-Video returns normalised tokens; LTX-2 returns what its decoders take.
        cells = (-1, arguments["height"] // 32, arguments["width"] // 32)
        video = self._denormalised(output.frames.transpose(1, 2).unflatten(2, cells))
        return Latents(video, None, prompt, settings, generator.get_state())

    def _assemble(self, schedule: dict[str, Any], from_image: bool) -> Any:
        components = self.components
        scheduler = getattr(diffusers.schedulers, schedule["_class_name"])
        parts = {"transformer": components.transformer, "vae": components.vae, "text_encoder": None, "tokenizer": None}
        if self._has_sound:
            parts |= {"audio_vae": components.audio_vae, "connectors": components.connectors, "vocoder": None}
            pipeline = diffusers.LTX2ImageToVideoPipeline if from_image else diffusers.LTX2Pipeline
        else:
            pipeline = diffusers.LTXImageToVideoPipeline if from_image else diffusers.LTXPipeline
        pipe = pipeline(scheduler=scheduler.from_config(schedule), **parts)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def _denormalised(self, latents: torch.Tensor) -> torch.Tensor:
        vae = self.components.vae
        mean, std = (statistic.float().view(1, -1, 1, 1, 1) for statistic in (vae.latents_mean, vae.latents_std))
        return latents * std / vae.config.scaling_factor + mean


def _loras_for(part: str, settings: Settings) -> list[Lora]:
    return [lora for lora in settings.loras if part in parts_changed_by(Path(lora.file["path"]))]
