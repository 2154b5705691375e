"""Reading an LTX folder in diffusers' format: what it holds, whether it is whole, and its modules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch

from ...parallel.weights.checkpoint import (
    DOWNLOAD_AGAIN,
    assign_weights,
    existing_shards,
    map_shards,
    read_header,
    read_json,
    shard_files,
)
from ...parallel.weights.inventory import ModelWeights
from ..hollow import HollowLayers

VIDEO_TRANSFORMER = "LTXVideoTransformer3DModel"
AUDIO_VIDEO_TRANSFORMER = "LTX2VideoTransformer3DModel"


def read_config(part: Path) -> dict[str, Any]:
    return read_json(part / "config.json")


def detect_family(folder: Path) -> str:
    index = read_json(folder / "model_index.json")
    entry = index.get("transformer")  # [library, class]
    transformer = entry[-1] if isinstance(entry, list) and entry else None
    if transformer not in (VIDEO_TRANSFORMER, AUDIO_VIDEO_TRANSFORMER):
        raise ValueError(
            f"{folder} holds a {index.get('_class_name', 'pipeline of unknown kind')}, which has no LTX transformer. "
            "Choose an LTX-Video, LTX-2 or MAGI-2 folder."
        )
    if transformer == VIDEO_TRANSFORMER:
        return "LTX-Video"
    if not read_config(folder / "transformer").get("cross_attn_mod"):
        return "LTX-2.0"
    return "LTX-2.5" if read_config(folder / "text_encoder").get("model_type", "").startswith("gemma4") else "LTX-2.3"


def required_parts(family: str) -> list[str]:
    """The components with weights that every run needs."""
    return [
        "transformer",
        "text_encoder",
        "vae",
        *([] if family == "LTX-Video" else ["connectors", "audio_vae", "vocoder"]),
    ]


def weight_files(part: Path) -> list[Path]:
    """A component's safetensors files, each checked to be whole. Where there is an index, files it omits are stale."""
    files = existing_shards(part, _stem(part))
    for file in files:
        read_header(file)
    return files


def check_tokenizer(part: Path) -> None:
    """Without its vocabulary, transformers would build an empty tokenizer and say nothing."""
    read_json(part / "tokenizer_config.json")
    if (part / "tokenizer.json").exists() or not any(part.glob("*.model")):
        read_json(part / "tokenizer.json")


def read_schedule(part: Path) -> dict[str, Any]:
    config = read_json(part / "scheduler_config.json")
    name = str(config.get("_class_name"))
    if not hasattr(diffusers.schedulers, name):
        raise ValueError(f"{part} holds a {name!r}, which diffusers {diffusers.__version__} lacks. Upgrade diffusers.")
    return config


def files_to_download(folder: Path, refining: bool) -> list[str]:
    """Patterns for what a run reads, given a folder with only the JSON files. Repositories hold much more."""
    parts = [*required_parts(detect_family(folder)), "diffusion_decoder", *["latent_upsampler"] * refining]
    patterns = ["tokenizer/*"]
    for part in parts:
        if (folder / part / "config.json").is_file():
            patterns += [f"{part}/{file.name}" for file in shard_files(folder / part, _stem(folder / part))]
    return patterns


def _stem(part: Path) -> str:
    """How the library that reads this component names its weights. Lightricks/LTX-2 has both sets in text_encoder."""
    config = read_config(part)
    if config.get("quantization_config"):
        raise ValueError(
            f"{part} is quantised, which pipelines do not support. Use the bfloat16 folder, whose weights are "
            "offloaded if they do not fit, or load an fp8 or int8 file with ComfyUI's own loaders."
        )
    is_transformers = "model_type" in config
    return "model" if is_transformers else "diffusion_pytorch_model"


def count_parameters(part: Path) -> int:
    headers = map(read_header, weight_files(part))
    return sum(math.prod(tensor.shape) for header in headers for tensor in header.tensors.values())


def map_tensors(part: Path) -> dict[str, torch.Tensor]:
    """Read-only views of the files: nothing is read until it is used, and processes share the pages."""
    return map_shards(part, _stem(part))


def class_named(name: str) -> Any:
    """None if diffusers lacks it. Its releases move classes from the LTX-2 pipelines to the top level."""
    return getattr(diffusers, name, None) or getattr(diffusers.pipelines.ltx2, name, None)


def build_empty(part: Path, **leave_out: int) -> Any:
    """The diffusers module that `part` describes, with its parameters on the meta device.

    `leave_out` overrides sizes for the build alone: the module's config still tells the truth.
    """
    config = read_config(part)
    name = config.get("_class_name", "")
    module_class = class_named(name)
    if diffusers.ModelMixin not in getattr(module_class, "__mro__", ()):
        raise ValueError(f"{part} holds a {name!r}, which diffusers {diffusers.__version__} lacks. Upgrade diffusers.")
    with HollowLayers():
        module = module_class.from_config(config | leave_out)
    module.register_to_config(**{name: config[name] for name in leave_out})
    return module.eval().requires_grad_(False)


def load_mapped(part: Path) -> Any:
    """A diffusers module whose weights are views of its files, in the dtype they are stored in."""
    module, tensors = build_empty(part), map_tensors(part)
    if extra := sorted(tensors.keys() - module.state_dict().keys()):
        raise ValueError(
            f"{part} has {len(extra)} tensors that diffusers {diffusers.__version__} does not use, such as {extra[0]}. "
            "Upgrade diffusers."
        )
    return assign_weights(module, tensors, part)


def weights_of(model: torch.nn.Module, blocks: Sequence[torch.nn.Module], dtype: torch.dtype) -> ModelWeights:
    """As from_pretrained does, cast to `dtype` what comes from files, and leave computed tables (RoPE's) alone."""
    computed = {name for name, _ in model.named_buffers()} - model.state_dict().keys()

    def dtype_of(name: str, stored: torch.Tensor) -> torch.dtype | None:
        return dtype if stored.is_floating_point() and name not in computed else None

    return ModelWeights(model, list(blocks), dtype_of=dtype_of)


def load_hollow(part: Path, dtype: torch.dtype) -> Any:
    """A module for the caller: its real class, config and latent statistics, but every parameter is empty."""
    module = build_empty(part)
    for owner in module.modules():
        for name, _ in list(owner.named_parameters(recurse=False)):
            setattr(owner, name, torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False))
    tensors = map_tensors(part)
    for name in ("latents_mean", "latents_std"):
        if name not in tensors:
            raise ValueError(f"{part} lacks the tensor {name}. {DOWNLOAD_AGAIN}")
        setattr(module, name, tensors[name].to(dtype, copy=True))
    return module
