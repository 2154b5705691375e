"""A patcher's weight patches, such as LoRAs and merges, as they cross to the workers."""

from __future__ import annotations

from typing import Any, TypedDict

import comfy.weight_adapter
import torch

from ...parallel.files import FileRef

ADAPTERS = {adapter.__name__: adapter for adapter in comfy.weight_adapter.adapters}
TENSOR_PREFIX = "\0tensor:"

WeightPatches = dict[str, list[Any]]  # by weight name, as in `ModelPatcher.patches`


class DynamicLoading(TypedDict):
    """How ComfyUI's dynamic patcher, the default on NVIDIA cards, would load the model. The classic one differs."""

    dtype: torch.dtype  # in which the model computes, and so patches its layers
    small_layers: list[str]  # that it patches the classic way, and quantises anew even without a patch
    uncast: list[str]  # those of their weights that it leaves in their file's dtype and not the model's


class SentLoras(TypedDict):
    """As a worker receives it."""

    patches: WeightPatches
    bundles: list[dict[str, torch.Tensor]]
    force_cast: bool
    dynamic: DynamicLoading | None


class MergedWeight(TypedDict):
    """In place of another model's weight, which workers map from its file."""

    merged_from: FileRef
    name: str
    dtype: torch.dtype  # to which the other model's loader cast it
