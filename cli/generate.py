"""`splitreel generate`: one video from a prompt."""

from __future__ import annotations

import argparse
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..models.limits import check_text
from ..models.pipeline import DECODERS, Lora, Pipeline, Progress, Settings
from ..models.pipeline_folders import download_pipeline, open_pipeline
from ..models.pipeline_output import check_output, write_mp4
from ..parallel.attention.chooser import KERNEL_NAMES
from ..parallel.files import file_ref
from ..parallel.layout import LAYOUT_NAMES
from ..parallel.weights.budget import WEIGHT_MODES
from ..workers.caller import executors
from ..workers.caller.config import ParallelConfig
from .images import read_image
from .terminal import add_common_arguments, progress_bar

_NUMBERS = {
    "width": (int, "in pixels"),
    "height": (int, "in pixels"),
    "frames": (int, "the video's length"),
    "frame_rate": (float, "frames per second"),
    "steps": (int, "sampling steps"),
    "guidance": (float, "for the picture; 1 is off"),
    "audio_guidance": (float, "for the sound; 1 is off"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder, or a Hugging Face id such as Lightricks/LTX-2.5-Diffusers")
    parser.add_argument("prompt", help="what is seen and heard")
    parser.add_argument("--image", type=Path, metavar="FILE", help="the first frame")
    parser.add_argument("--output", type=Path, default=Path("video.mp4"), metavar="FILE", help="default: video.mp4")
    add_common_arguments(parser)

    video = parser.add_argument_group("the video (each defaults to the model's own choice)")
    video.add_argument("--negative", metavar="TEXT", help="what to avoid")
    video.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    video.add_argument("--tier", help="a named size; MAGI-2 has 272p, 540p and 1080p, which refines")
    for name, (kind, summary) in _NUMBERS.items():
        video.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=summary)
    video.add_argument("--refine", action="store_true", help="enlarge and add detail in a second stage")
    for name, stage in (("--lora", "sampling"), ("--refine-lora", "refining")):
        video.add_argument(
            name, action="append", default=[], metavar="FILE[:STRENGTH]", help=f"for {stage}; may repeat"
        )
    video.add_argument("--decoder", choices=DECODERS, default="auto")

    workers = parser.add_argument_group("the workers")
    workers.add_argument("--weights", choices=WEIGHT_MODES, default="auto")
    workers.add_argument("--layout", default="auto", help=f'{", ".join(LAYOUT_NAMES)}, or such as "ring=2 ulysses=4"')
    workers.add_argument("--kernel", choices=KERNEL_NAMES, default="auto")


def run(args: argparse.Namespace) -> int:
    # All that can be refused without the model comes before a download of tens of gigabytes.
    check_output(args.output)
    texts = [args.prompt, args.negative or ""]
    for text in texts:
        check_text(text)
    parallel_config = ParallelConfig(args.devices, args.weights, args.layout, args.kernel)
    numbers = {name: getattr(args, name) for name in _NUMBERS}
    first = Settings(args.seed, image=args.image and read_image(args.image), loras=_loras(args.lora), **numbers)
    second = Settings(loras=_loras(args.refine_lora)) if args.refine or args.refine_lora else None
    if args.tier and (first.width or first.height):
        raise ValueError("--tier sets the size. Leave out --width and --height.")

    pipeline = open_pipeline(file_ref(*_find_model(args.model, first, second is not None))).on(parallel_config)
    if args.tier:
        first, second = _with_tier(pipeline, args.tier, first, second)
    for text in texts:
        pipeline.check_prompt(text)
    pipeline.check(first, second, args.decoder)

    seconds: dict[str, float] = {}

    @contextmanager
    def stage(name: str) -> Iterator[Progress]:
        start = time.perf_counter()
        with progress_bar(name.capitalize()) as progress:
            yield progress
        seconds[name] = round(time.perf_counter() - start, 2)

    with executors.running(parallel_config) as executor:
        with stage("encode"):
            prompt = pipeline.encode(args.prompt, args.negative)
        with stage("sample") as progress:
            latents = pipeline.sample(prompt, first, progress)
        if second is not None:
            with stage("refine") as progress:
                latents = pipeline.refine(latents, second, progress)
        with stage("decode") as progress:
            video = pipeline.decode(latents, args.decoder, progress)
        notes = executor.status()["notes"]
    write_mp4(video, args.output)

    frames, height, width, _ = video.frames.shape
    if args.json:
        shape = {"width": width, "height": height, "frames": frames, "frame_rate": video.frame_rate}
        report = {"output": str(args.output), "family": pipeline.family, "seed": args.seed, **shape}
        report |= {"sound": video.audio is not None, "devices": str(parallel_config.device_set()), "seconds": seconds}
        print(json.dumps(report | {"notes": notes}, indent=2))
    else:
        print(*(f"{topic}: {text}" for topic, text in notes.items()), sep="\n")
        size = f"{width}x{height}, {frames} frames at {video.frame_rate:g} fps"
        took = f"{sum(seconds.values()):.0f} s on {parallel_config.device_set()}"
        print(f"Wrote {args.output}: {pipeline.family}, {size}, in {took}.")
    return 0


def _find_model(text: str, settings: Settings, refining: bool) -> tuple[Path, str]:
    """The folder, and the name by which other hosts find their copy."""
    path = Path(text).expanduser()
    # "models/lxt" is a mistyped folder, not a repository, where models/ exists.
    if path.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text) or path.parent.is_dir():
        return path, f"diffusers/{path.resolve().name}"
    return download_pipeline(text, settings, refining), f"diffusers/{path.name}"


def _with_tier(
    pipeline: Pipeline, name: str, first: Settings, second: Settings | None
) -> tuple[Settings, Settings | None]:
    tier = pipeline.tiers.get(name.strip().lower())
    if tier is None:
        advice = f"Use {', '.join(pipeline.tiers)}." if pipeline.tiers else "Give --width and --height."
        raise ValueError(f'{pipeline.family} has no tier "{name}". {advice}')
    if tier.refine:
        second = replace(second or Settings(), width=tier.refine[0], height=tier.refine[1])
    return replace(first, width=tier.sample[0], height=tier.sample[1]), second


def _loras(texts: list[str]) -> tuple[Lora, ...]:
    loras = []
    for text in texts:
        match = re.fullmatch(r"(.+):(-?\d*\.?\d+)", text)
        path, strength = (Path(match[1]), float(match[2])) if match else (Path(text), 1.0)
        loras.append(Lora(file_ref(path.expanduser(), f"loras/{path.name}"), strength))
    return tuple(loras)
