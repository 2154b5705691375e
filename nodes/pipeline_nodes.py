"""Nodes for models that load from a folder: LTX in diffusers format, and MAGI-2.

They hold no weights, and import diffusers and transformers only when they run.
"""

from __future__ import annotations

import hashlib
import json
import time
from pathlib import Path
from typing import Any

import comfy.utils
import folder_paths
import torch
from comfy_api.latest import io, ui

from ..comfyui import families
from ..comfyui.caller.queueing import pipeline_folders_of
from ..comfyui.caller.summary import say, showing_warnings
from ..models.pipeline import DECODERS, Latents, Lora, Pipeline, Progress, Prompt, Settings, Video
from ..models.pipeline_folders import check_frames, find_pipelines, open_pipeline
from ..parallel.files import FileRef, file_ref, stamp

CATEGORY = "Splitreel"
PipelineSocket = io.Custom("SPLITREEL_PIPELINE")
PromptSocket = io.Custom("SPLITREEL_PROMPT")
LatentsSocket = io.Custom("SPLITREEL_LATENTS")

_FOLDER_KIND = "diffusers"
_NO_LORA = "none"
_DEFAULT = "0 takes the model's default"


class SplitreelLoadPipeline(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplitreelLoadPipeline",
            display_name="Splitreel Load Pipeline",
            category=CATEGORY,
            description="Opens an LTX folder in diffusers format, or a MAGI-2 folder. Weights load on the workers.",
            search_aliases=["load ltx diffusers", "load magi-2", "load model folder"],
            inputs=[
                io.Combo.Input(
                    "folder",
                    options=list(_pipeline_folders()),
                    tooltip="A downloaded repository in ComfyUI's models/diffusers folder. Its family is detected.",
                )
            ],
            outputs=[PipelineSocket.Output("pipeline", tooltip="Pass it through the Launcher to use several GPUs.")],
        )

    @classmethod
    def fingerprint_inputs(cls, folder: str | None = None) -> str:
        known = folder in _pipeline_folders()
        return hashlib.sha256(json.dumps(_folder_ref(folder)).encode()).hexdigest() if folder and known else ""

    @classmethod
    def execute(cls, folder: str) -> io.NodeOutput:
        return io.NodeOutput(open_pipeline(_folder_ref(folder)))


class SplitreelEncodePrompt(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplitreelEncodePrompt",
            display_name="Splitreel Encode Prompt",
            category=CATEGORY,
            description="Runs the pipeline's text encoder on a worker. A new seed or image does not run it again.",
            search_aliases=["pipeline text encode", "ltx prompt", "magi-2 prompt"],
            inputs=[
                _pipeline_input(),
                io.String.Input(
                    "text",
                    multiline=True,
                    dynamic_prompts=False,  # MAGI-2's structured prompts are JSON, whose braces would be expanded
                    tooltip="What is seen and heard. These models do best with a long, literal description.",
                ),
                io.String.Input(
                    "negative",
                    multiline=True,
                    dynamic_prompts=False,
                    default="",
                    tooltip="What to avoid. Empty takes the model's default. It has no effect at a guidance of 1.",
                ),
            ],
            outputs=[PromptSocket.Output("prompt", tooltip="Both texts, encoded for this pipeline.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, pipeline: Pipeline, text: str, negative: str) -> io.NodeOutput:
        with showing_warnings(cls.hidden.unique_id):
            return io.NodeOutput(pipeline.encode(text, negative if negative.strip() else None))


class SplitreelSample(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplitreelSample",
            display_name="Splitreel Sample",
            category=CATEGORY,
            description="Text-to-video, or image-to-video when an image is connected.",
            search_aliases=["pipeline sampler", "ltx text to video", "magi-2 image to video"],
            inputs=[
                _pipeline_input(),
                PromptSocket.Input("prompt", tooltip="From Splitreel Encode Prompt, on the same pipeline."),
                io.Int.Input(
                    "seed",
                    min=0,
                    max=2**64 - 1,
                    default=0,
                    control_after_generate=True,
                    tooltip="The same seed draws the same noise on any number of workers.",
                ),
                *_size_inputs("LTX takes multiples of 32. MAGI-2's tiers are 448x256 (272p) and 896x512 (540p)."),
                _count("frames", 4097, f"{_DEFAULT}. LTX takes a multiple of 8, plus 1. MAGI-2 was made for 125."),
                _scale("frame_rate", 240, f"Frames per second. {_DEFAULT}; MAGI-2's is fixed."),
                _count(
                    "steps", 1000, f"{_DEFAULT}: 8 for distilled LTX-2, 30 for LTX-2, 50 for LTX-Video, 100 for MAGI-2."
                ),
                _scale("guidance", 100, f"How closely the picture follows the prompt; 1 is off. {_DEFAULT}."),
                _scale("audio_guidance", 100, f"How closely the sound follows the prompt; 1 is off. {_DEFAULT}."),
                io.Image.Input("image", optional=True, tooltip="The first frame. LTX crops it to the video's shape."),
                *_lora_inputs("A LoRA for this stage (LTX only)."),
            ],
            outputs=[_latents_output()],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def validate_inputs(cls, frames: Any = None) -> bool | str:
        """Here, and not after the text encoder has run. A link's value is not known yet."""
        folders = [*filter(None, map(_pipeline_folders().get, pipeline_folders_of(cls.hidden.unique_id)))]
        try:
            for folder in folders if frames else ():
                check_frames(folder, int(frames))
        except ValueError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, lora: str | None = None, **_: Any) -> str:
        return _lora_stamp(lora)

    @classmethod
    def execute(
        cls,
        pipeline: Pipeline,
        prompt: Prompt,
        seed: int,
        image: torch.Tensor | None = None,
        lora: str = _NO_LORA,
        lora_strength: float = 1.0,
        **numbers: Any,
    ) -> io.NodeOutput:
        if image is not None and len(image) != 1:
            raise ValueError(f"The image input holds {len(image)} images. Pick one, with Get Image from Batch.")
        first = None if image is None else image[0, ..., :3].cpu()
        settings = Settings(seed, image=first, loras=_loras(lora, lora_strength), **_given(numbers))
        return io.NodeOutput(pipeline.sample(prompt, settings, _progress()))


class SplitreelRefine(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplitreelRefine",
            display_name="Splitreel Refine",
            category=CATEGORY,
            description="Enlarges a sampled video and adds detail: MAGI-2's refiner, or LTX-2's second stage.",
            search_aliases=["magi-2 refiner", "1080p", "ltx second stage", "upscale latents"],
            inputs=[
                _pipeline_input(),
                LatentsSocket.Input("latents", tooltip="From Splitreel Sample. Its prompt and seed carry on."),
                *_size_inputs("MAGI-2 refines 540p to 1920x1088 (1080p). LTX-2 doubles the size."),
                _count("steps", 1000, f"{_DEFAULT}: 5 for MAGI-2, 3 for LTX-2."),
                _scale("guidance", 100, f"How closely the picture follows the prompt; 1 is off. {_DEFAULT}."),
                *_lora_inputs(
                    "A LoRA for this stage (LTX only). LTX-2 that is not distilled needs its distilled LoRA."
                ),
            ],
            outputs=[_latents_output()],
        )

    @classmethod
    def fingerprint_inputs(cls, lora: str | None = None, **_: Any) -> str:
        return _lora_stamp(lora)

    @classmethod
    def execute(
        cls, pipeline: Pipeline, latents: Latents, lora: str = _NO_LORA, lora_strength: float = 1.0, **numbers: Any
    ) -> io.NodeOutput:
        settings = Settings(loras=_loras(lora, lora_strength), **_given(numbers))
        return io.NodeOutput(pipeline.refine(latents, settings, _progress()))


class SplitreelDecode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplitreelDecode",
            display_name="Splitreel Decode",
            category=CATEGORY,
            description="Decodes picture and sound on the workers. Connect all three outputs to Create Video.",
            search_aliases=["pipeline vae decode", "ltx diffusion decoder", "magi-2 decode"],
            inputs=[
                _pipeline_input(),
                LatentsSocket.Input("latents", tooltip="From Splitreel Sample or Splitreel Refine."),
                io.Combo.Input(
                    "decoder",
                    options=list(DECODERS),
                    default="auto",
                    tooltip="auto takes LTX-2.5's diffusion decoder where the folder has it. conv is faster.",
                ),
            ],
            outputs=_video_outputs(),
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def validate_inputs(cls, decoder: str | None = None) -> bool | str:
        """Here, and not after all the sampling."""
        if decoder not in (None, *DECODERS):
            return f'There is no decoder "{decoder}". Use one of {", ".join(DECODERS)}.'
        for name in pipeline_folders_of(cls.hidden.unique_id) if decoder == "diffusion" else ():
            if (folder := _pipeline_folders().get(name)) and not (folder / "diffusion_decoder").is_dir():
                return f'{name} has no "diffusion" decoder. Use auto or conv.'
        return True

    @classmethod
    def execute(cls, pipeline: Pipeline, latents: Latents, decoder: str) -> io.NodeOutput:
        with showing_warnings(cls.hidden.unique_id):
            return io.NodeOutput(*_video_values(pipeline.decode(latents, decoder, _progress())))


class SplitreelSetupCheck(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplitreelSetupCheck",
            display_name="Splitreel Set-up Check",
            category=CATEGORY,
            description=(
                "Samples and decodes a tiny random model with the launcher and without, and compares the videos. "
                "It needs no download, and the picture is noise."
            ),
            search_aliases=["test gpus", "multi gpu demo", "setup check"],
            inputs=[
                io.String.Input(
                    "devices",
                    default="auto",
                    tooltip='"auto" for every GPU, a list of GPUs such as "0,2", or "cpu:N".',
                )
            ],
            outputs=[*_video_outputs(), io.String.Output("report", tooltip="The verdict, the link and the kernel.")],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, devices: str | None = None) -> int:
        return time.time_ns()  # a cached answer would say nothing of the machine as it is now

    @classmethod
    def execute(cls, devices: str) -> io.NodeOutput:
        (setup_check,) = families.modules("setup_check")
        scratch = Path(folder_paths.get_temp_directory())
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            report, video = setup_check.check_setup(devices, _progress(), scratch)
        except (ValueError, RuntimeError) as error:
            say(cls.hidden.unique_id, f"FAILED: {error}")
            raise
        say(cls.hidden.unique_id, str(report))
        if not report.passed:
            raise RuntimeError(str(report))
        return io.NodeOutput(*_video_values(video), str(report), ui=ui.PreviewText(str(report)))


NODES = [
    SplitreelLoadPipeline,
    SplitreelEncodePrompt,
    SplitreelSample,
    SplitreelRefine,
    SplitreelDecode,
    SplitreelSetupCheck,
]


def _pipeline_input() -> io.Input:
    return PipelineSocket.Input("pipeline", tooltip="From the Splitreel Launcher, or from Load Pipeline for one GPU.")


def _count(name: str, most: int, tooltip: str, step: int = 1) -> io.Input:
    return io.Int.Input(name, default=0, min=0, max=most, step=step, tooltip=tooltip)


def _scale(name: str, most: float, tooltip: str) -> io.Input:
    return io.Float.Input(name, default=0.0, min=0.0, max=most, step=0.1, round=0.001, tooltip=tooltip)


def _size_inputs(rule: str) -> list[io.Input]:
    return [_count(name, 8192, f"In pixels; {_DEFAULT}. {rule}", step=32) for name in ("width", "height")]


def _lora_inputs(tooltip: str) -> list[io.Input]:
    names = [_NO_LORA, *folder_paths.get_filename_list("loras")]
    return [
        io.Combo.Input("lora", options=names, default=_NO_LORA, optional=True, tooltip=tooltip),
        io.Float.Input(
            "lora_strength", default=1.0, min=-10.0, max=10.0, step=0.01, optional=True, tooltip="1 is as trained."
        ),
    ]


def _latents_output() -> io.Output:
    return LatentsSocket.Output("latents", tooltip="For Splitreel Refine or Splitreel Decode.")


def _video_outputs() -> list[io.Output]:
    return [
        io.Image.Output("frames", tooltip="The video's frames."),
        io.Audio.Output("audio", tooltip="The sound. LTX-Video has none."),
        io.Float.Output("frame_rate", tooltip="Frames per second."),
    ]


def _video_values(video: Video) -> tuple[torch.Tensor, dict[str, Any] | None, float]:
    audio = None if video.audio is None else {"waveform": video.audio[None], "sample_rate": video.sample_rate}
    return video.frames, audio, float(video.frame_rate)


def _given(numbers: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in numbers.items() if value != 0}


def _progress() -> Progress:
    return comfy.utils.ProgressBar(1).update_absolute


def _pipeline_folders() -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for root in map(Path, folder_paths.get_folder_paths(_FOLDER_KIND)):
        for name in find_pipelines(root):
            folders.setdefault(name, root / name)
    return folders


def _folder_ref(name: str) -> FileRef:
    """Only listed folders open: ComfyUI does not check a value that arrives over a link."""
    path = _pipeline_folders().get(name)
    if path is None:
        raise ValueError(f"{name!r} is not a pipeline in ComfyUI's models/{_FOLDER_KIND} folder. Download it there.")
    return file_ref(path, f"{_FOLDER_KIND}/{name}")


def _lora_stamp(name: str | None) -> str:
    """So that a LoRA which was saved again is not answered from ComfyUI's cache."""
    is_listed = name in folder_paths.get_filename_list("loras")
    return stamp(Path(folder_paths.get_full_path("loras", name) or "")) if is_listed else ""


def _loras(name: str, strength: float) -> tuple[Lora, ...]:
    if name == _NO_LORA or strength == 0:
        return ()
    if name not in folder_paths.get_filename_list("loras"):
        raise ValueError(f"{name!r} is not in ComfyUI's models/loras folder. Choose one of the listed LoRAs.")
    return (Lora(file_ref(folder_paths.get_full_path_or_raise("loras", name), f"loras/{name}"), strength),)
