"""How each family of models is recognised. A family says so in `comfyui/families/<name>/signs.json`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

FAMILIES_FOLDER = Path(__file__).parents[1] / "comfyui" / "families"


@dataclass(frozen=True, eq=False)
class Signs:
    name: str  # for people
    model_keys: Sequence[Sequence[str]] = ()  # a file is the family's if it has all the tensors of one of these lists
    vae_keys: Sequence[Sequence[str]] = ()  # likewise, of the video VAE
    vae_is_shared: bool = False  # image models use it too
    file_names: str = "(?!)"  # a regular expression, searched without regard to case
    text_encoder_types: Sequence[str] = ()  # values of Load CLIP's `type` that no other model uses
    text_encoder_loaders: Sequence[str] = ()  # classes of ComfyUI's own nodes
    conditioning_nodes: Sequence[str] = ()  # the starts of their classes' names
    own_type_loaders: Sequence[str] = ()  # parts of the class names of loaders whose models are not ComfyUI's
    unsplit_nodes: Mapping[str, str] = field(default_factory=dict)  # by class: why sampling behind it is not split


PIPELINE = Signs("Splitreel pipeline")
UNNAMED = Signs("model that the user has pointed out")
OTHER = Signs("model that the launcher does not split")


@cache
def families() -> list[Signs]:
    return [Signs(**json.loads(file.read_bytes())) for file in sorted(FAMILIES_FOLDER.glob("*/signs.json"))]


def family_names() -> str:
    """Such as "A, B or C"."""
    *others, last = sorted(family.name for family in families())
    return f"{', '.join(others)} or {last}" if others else last
