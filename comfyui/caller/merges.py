"""Models merged in the graph. A merge's patches hold the other model's weights, which workers map from its file."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ...parallel.files import file_ref
from ...parallel.weights.checkpoint import map_safetensors
from ..shared.loaders import model_name
from ..shared.weight_identity import has_bytes_of
from ..shared.weight_patches import MergedWeight, WeightPatches


def by_file(patches: WeightPatches, files: Iterable[Path]) -> WeightPatches:
    """`patches` with a `MergedWeight` in place of each merged weight that one of `files` holds."""
    if not any(isinstance(patch, list) for entries in patches.values() for _, patch, *_ in entries):
        return patches
    folders = ("diffusion_models", "checkpoints")
    sources = [(file_ref(path, model_name(str(path), folders)), map_safetensors(path)) for path in files]

    def find(key: str, weight: torch.Tensor, convert: Any) -> Any:
        is_plain = convert.__name__ == "<lambda>"  # a quantised layer converts with a method of its own
        for ref, stored in sources if is_plain else ():
            for name in (f"model.{key}", key, key.removeprefix("diffusion_model.")):
                if name in stored and _is_stored(weight, stored[name]):
                    return MergedWeight(merged_from=ref, name=name, dtype=weight.dtype)
        return weight, convert

    def rewrite(key: str, entries: list[Any]) -> list[Any]:
        return [
            (strength, [find(key, *patch[0]), *rewrite(key, patch[1:])] if isinstance(patch, list) else patch, *rest)
            for strength, patch, *rest in entries
        ]

    return {key: rewrite(key, entries) for key, entries in patches.items()}


def _is_stored(weight: torch.Tensor, stored: torch.Tensor) -> bool:
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.shape == stored.shape
    return is_plain and has_bytes_of(weight, stored, at_a_glance=True) and has_bytes_of(weight, stored)
