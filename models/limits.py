"""The most that a pipeline takes, far above real use. Beyond it a job would only fill the memory or run for days."""

from __future__ import annotations

RANGES: dict[str, tuple[float, float]] = {
    "width": (1, 16_384),
    "height": (1, 16_384),
    "frames": (1, 10_001),
    "frame_rate": (0.1, 1_000),
    "steps": (1, 10_000),
    "guidance": (0, 1_000),
    "audio_guidance": (0, 1_000),
}
MOST_VIDEO_PIXELS = 20 * 10**9  # over all frames: 4K at 50 fps for 48 s
MOST_SECONDS = 3_600
MOST_IMAGE_PIXELS = 120 * 10**6
MOST_PROMPT_CHARACTERS = 100_000


def check_range(name: str, value: float) -> None:
    least, most = RANGES[name]
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}, which is outside the limits. Use {least:,} to {most:,}.")


def check_video_size(width: int, height: int, frames: int, frame_rate: float | None) -> None:
    if width * height * frames > MOST_VIDEO_PIXELS:
        raise ValueError(
            f"{frames} frames of {width}x{height} are over the limit of {MOST_VIDEO_PIXELS:,} pixels. "
            "Make the video smaller or shorter."
        )
    if frame_rate and frames / frame_rate > MOST_SECONDS:
        raise ValueError(
            f"{frames} frames at {frame_rate:g} fps are over the limit of {MOST_SECONDS:,} seconds. "
            "Use fewer frames, or a higher frame_rate."
        )


def check_image_size(width: int, height: int) -> None:
    if width * height > MOST_IMAGE_PIXELS:
        raise ValueError(
            f"The image is {width}x{height}, over the limit of {MOST_IMAGE_PIXELS // 10**6} megapixels. Scale it down."
        )


def check_text(text: str) -> None:
    if len(text) > MOST_PROMPT_CHARACTERS:
        raise ValueError(
            f"A prompt has {len(text):,} characters, over the limit of {MOST_PROMPT_CHARACTERS:,}. Shorten it."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(error.start - 20, 0) : error.start]
        raise ValueError(
            f"A prompt is not valid UTF-8 at character {error.start + 1}, after {before!r}. "
            "Save its file as UTF-8, or type that character again."
        ) from None
