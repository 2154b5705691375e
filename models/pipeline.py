"""What the pipeline nodes and `splitreel generate` need from a model that is loaded from a folder.

A run is `encode`, `sample`, optionally `refine`, then `decode`. Nothing here imports diffusers or transformers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import torch

from . import limits

if TYPE_CHECKING:
    from ..parallel.files import FileRef
    from ..workers.caller.config import ParallelConfig

UNSET = "Leave it out, or set it to 0 on a node,"  # a widget always has a value

# Told (done, total) as work goes on. It may raise to cancel.
Progress = Callable[[int, int], None]


def no_progress(done: int, total: int) -> None:
    """The `Progress` of a caller that shows none."""


@dataclass(frozen=True)
class Lora:
    file: FileRef
    strength: float = 1.0

    def __post_init__(self) -> None:
        if not math.isfinite(self.strength):
            raise ValueError(f"The strength of {self.file['name']} is {self.strength}. Use a number such as 1.")


@dataclass(frozen=True, eq=False)
class Settings:
    """One sampling or refining stage. None stands for the model's own default."""

    seed: int = 0
    width: int | None = None
    height: int | None = None
    frames: int | None = None
    frame_rate: float | None = None
    steps: int | None = None
    guidance: float | None = None
    audio_guidance: float | None = None
    image: torch.Tensor | None = None  # [height, width, 3] in 0..1, of any size: the first frame
    loras: tuple[Lora, ...] = ()

    def __post_init__(self) -> None:
        for name in limits.RANGES:
            if (value := getattr(self, name)) is None:
                continue
            if not 0 < value < math.inf:
                raise ValueError(f"{name} is {value}, but must be above 0. {UNSET} for the model's default.")
            limits.check_range(name, value)
        if self.width and self.height and self.frames:
            limits.check_video_size(self.width, self.height, self.frames, self.frame_rate)
        if self.image is not None and self.image.ndim == 3:
            limits.check_image_size(self.image.shape[1], self.image.shape[0])
            if not self.image.sum().isfinite():
                raise ValueError("The image has values that are not finite. Mend the node that made it.")
        if not 0 <= self.seed < 2**64:
            raise ValueError(f"seed is {self.seed}, but must be between 0 and {2**64 - 1}.")


@dataclass(frozen=True)
class Tier:
    """A named output size: the (width, height) to sample and, if there is a second stage, to refine to."""

    sample: tuple[int, int]
    refine: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False)
class Prompt:
    """A prompt and its negative, encoded. It serves text- and image-to-video alike.

    A model that words the prompt differently when given an image encodes both wordings, so that neither a new seed nor
    a new image brings the text encoder back.
    """

    family: str
    text: str
    negative: str
    features: Mapping[str, torch.Tensor]  # on the CPU; the keys are the model's own


@dataclass(frozen=True, eq=False)
class Latents:
    """A sampled video, with all that `refine` and `decode` need. Tensors are on the CPU, in the model's own layout."""

    video: torch.Tensor
    audio: torch.Tensor | None
    prompt: Prompt
    settings: Settings  # of the stage that made it, with the defaults filled in
    # Where that stage left its CPU generator, so that later stages continue the seed's noise and do not repeat it.
    generator_state: torch.Tensor

    def generator(self) -> torch.Generator:
        return torch.Generator().set_state(self.generator_state)


@dataclass(frozen=True, eq=False)
class Video:
    frames: torch.Tensor  # [frames, height, width, 3], float32 in 0..1, on the CPU
    frame_rate: float
    audio: torch.Tensor | None = None  # [channels, samples], float32, on the CPU
    sample_rate: int = 0


@runtime_checkable
class Pipeline(Protocol):
    """A weightless, immutable handle on a model folder. Weights load on the workers, when a stage first needs them.

    What a model cannot do (a size, a LoRA, a decoder) raises ValueError with the nearest thing that it can.
    """

    @property
    def family(self) -> str:
        """The model's name for people, such as "LTX-2.5"."""

    @property
    def tiers(self) -> Mapping[str, Tier]:
        """The sizes that the model was made for, by name."""

    def on(self, parallel_config: ParallelConfig) -> Pipeline:
        """A copy that runs on these workers. Without one, a pipeline runs on a single worker."""

    def check(self, settings: Settings, refine: Settings | None = None, decoder: str = "auto") -> None:
        """Refuse bad settings, or a job that cannot fit in memory, before any weight is loaded.

        The stages check for themselves; this lets a caller that knows the whole job fail before `encode`.
        """

    def check_prompt(self, text: str) -> None:
        """Likewise for a prompt or its negative."""

    def encode(self, text: str, negative: str | None = None) -> Prompt:
        """Run the text encoder. None stands for the model's default negative prompt."""

    def sample(self, prompt: Prompt, settings: Settings, progress: Progress = no_progress) -> Latents:
        """Text-to-video, or image-to-video when `settings.image` is given."""

    def refine(self, latents: Latents, settings: Settings, progress: Progress = no_progress) -> Latents:
        """Enlarge and sample again. The noise continues from `latents`, so `settings.seed` is not read."""

    def decode(self, latents: Latents, decoder: str = "auto", progress: Progress = no_progress) -> Video:
        """Pixels and sound. `decoder` is one of `DECODERS`; "auto" takes the best that the folder has."""


DECODERS = ("auto", "conv", "diffusion")


def require_grid(name: str, value: int, step: int, offset: int = 0) -> None:
    """Refuse a size that is not `step * k + offset`, naming the nearest ones that are."""
    below = (value - offset) // step * step + offset
    if below == value:
        return
    nearest = " or ".join(str(valid) for valid in (below, below + step) if valid > 0)
    rule = f"a multiple of {step}" + (f", plus {offset}" if offset else "")
    raise ValueError(f"{name} is {value}, but must be {rule}. Use {nearest}.")
