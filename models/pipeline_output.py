"""Writing a `Video` as an MP4 file."""

from __future__ import annotations

import os
import secrets
from fractions import Fraction
from pathlib import Path

import av
import torch

from .pipeline import Video

_CHANNEL_LAYOUTS = {1: "mono", 2: "stereo"}


def check_output(path: Path) -> None:
    """Refuse a path that `write_mp4` could not write, so that a long job does not fail at its very end."""
    if not path.name.lower().endswith(".mp4"):
        raise ValueError(f"The output {path} must end in .mp4.")
    if os.path.isdir(path):
        raise ValueError(f"The output {path} is a folder. Name a file.")
    if not os.path.isdir(path.parent):
        raise ValueError(f"The output's folder {path.parent} does not exist. Create it first.")
    trial = _partial_beside(path)
    try:
        trial.touch(exist_ok=False)
    except OSError as error:
        raise ValueError(
            f"The output's folder {path.parent} is not writable ({error.strerror}). Choose another."
        ) from None
    try:  # only the file system knows which names it takes
        if not os.path.lexists(path):
            trial = trial.rename(path)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ValueError(f"The output cannot be called {path.name!r} ({reason}). Choose another name.") from None
    finally:
        trial.unlink()


def write_mp4(video: Video, path: Path) -> None:
    """H.264 with AAC sound. An existing file is replaced only once the new one is whole."""
    partial = _partial_beside(path)
    try:
        # Given a name, FFmpeg would read what stands before a colon as a protocol.
        with partial.open("wb") as file, av.open(file, "w", format="mp4") as container:
            _encode(video, container)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    try:
        partial.replace(path)
    except OSError as error:  # on Windows, a player may hold the old file open
        raise OSError(f"{path} could not be replaced ({error.strerror}). The video is in {partial}.") from None


def _partial_beside(path: Path) -> Path:
    return path.with_name(f"splitreel-{secrets.token_hex(4)}.mp4")


def _encode(video: Video, container: av.container.OutputContainer) -> None:
    # diffusers' own exporter truncates the frame rate, which would put 12.5 fps out of step with its sound.
    rate = Fraction(video.frame_rate).limit_denominator(1001)
    picture = container.add_stream("libx264", rate=rate, options={"crf": "18"})
    picture.height, picture.width = video.frames.shape[1:3]
    picture.pix_fmt = "yuv420p"

    if video.audio is not None:
        layout = _CHANNEL_LAYOUTS[len(video.audio)]
        sound = container.add_stream("aac", rate=video.sample_rate, layout=layout)
        samples = av.AudioFrame.from_ndarray(video.audio.clamp(-1, 1).contiguous().numpy(), "fltp", layout)
        samples.sample_rate, samples.pts = video.sample_rate, 0
        container.mux([*sound.encode(samples), *sound.encode(None)])

    for frame in video.frames:
        pixels = frame.mul(255).round().clamp(0, 255).to(torch.uint8).contiguous()
        container.mux(picture.encode(av.VideoFrame.from_ndarray(pixels.numpy(), "rgb24")))
    container.mux(picture.encode(None))
