"""LoRA files on diffusers' LTX modules. diffusers and PEFT apply them; this makes sure that no part is left out."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch

from ...parallel.files import FileRef
from ...parallel.weights.checkpoint import map_safetensors, read_header
from ...workers.worker.context import WorkerContext

_PREFIXES = {
    "transformer": ("transformer.", "diffusion_model."),
    "connectors": ("connectors.", "text_embedding_projection."),
}
_FACTORS = (".lora_A.weight", ".lora_B.weight")


def parts_changed_by(file: Path) -> set[str]:
    """Which of a pipeline's components the LoRA changes, from its header alone."""
    if file.suffix.lower() not in (".safetensors", ".sft"):
        raise ValueError(f"{file.name} is not a .safetensors file, which pipelines need a LoRA to be.")
    parts = set()
    for name in read_header(file).tensors:
        part = next((part for part, prefixes in _PREFIXES.items() if name.startswith(prefixes)), None)
        if part is None or not _usual_name(name).endswith((*_FACTORS, ".alpha")):
            raise ValueError(
                f"{file.name} is not an LTX LoRA that pipelines can apply: it has the tensor {name}. "
                "Choose a plain LoRA for this model, or use it with ComfyUI's own loaders."
            )
        parts.add(part)
    if not parts:
        raise ValueError(f"{file.name} holds no tensors. Download it again.")
    return parts


def apply_loras(ctx: WorkerContext, module: Any, part: str, loras: Sequence[tuple[FileRef, float]]) -> None:
    """Give `module`, a pipeline's `part`, these adapters and no others. Those that it has already are not read again.

    Adapters are further parameters, so the mapped weights stay shared and stay on the device.
    """
    files: dict[str, Path] = {}
    strengths: dict[str, float] = {}
    for ref, strength in loras:
        file = ctx.locate(ref)
        if part in parts_changed_by(file):
            name = "lora_" + hashlib.sha256(json.dumps(ref).encode()).hexdigest()[:16]
            files[name], strengths[name] = file, strengths.get(name, 0.0) + strength
    present = set(getattr(module, "peft_config", ()))
    if unwanted := present - files.keys():
        module.delete_adapters(sorted(unwanted))
    for name, file in files.items():
        if name not in present:
            factors, metadata = _read(file, part, module)
            _check_fit(file, factors, part, module)
            module.load_lora_adapter(factors, prefix=part, adapter_name=name, metadata=metadata, low_cpu_mem_usage=True)
    if strengths:
        module.set_adapters(list(strengths), list(strengths.values()))
    module.eval().requires_grad_(False)


def _usual_name(name: str) -> str:
    return name.replace(".lora_down.", ".lora_A.").replace(".lora_up.", ".lora_B.")


def _read(file: Path, part: str, module: Any) -> tuple[dict[str, torch.Tensor], dict[str, Any] | None]:
    stored = map_safetensors(file)
    tensors = {_usual_name(name): tensor for name, tensor in stored.items() if name.startswith(_PREFIXES[part])}
    metadata = (read_header(file).metadata or {}).get("lora_adapter_metadata")

    # ComfyUI's trainers store a scale of alpha / rank beside the factors, which diffusers' LTX loaders refuse.
    for name in [name for name in tensors if name.endswith(".alpha")]:
        alpha, up = tensors.pop(name), name.removesuffix(".alpha") + ".lora_B.weight"
        if up in tensors and alpha.item() != tensors[up].shape[1]:
            tensors[up] = tensors[up] * (alpha.item() / tensors[up].shape[1])

    video_only = isinstance(module, diffusers.LTXVideoTransformer3DModel)
    loader = diffusers.loaders.LTXVideoLoraLoaderMixin if video_only else diffusers.loaders.LTX2LoraLoaderMixin
    factors = {name: tensor for name, tensor in loader.lora_state_dict(tensors).items() if name.startswith(f"{part}.")}
    return factors, json.loads(metadata) if metadata else None


def _check_fit(file: Path, factors: dict[str, torch.Tensor], part: str, module: Any) -> None:
    layers = dict(module.named_modules(prefix=part))
    for name in {name.rsplit(".lora_", 1)[0] for name in factors}:
        down, up = (factors.get(name + suffix) for suffix in _FACTORS)
        if down is None or up is None:
            raise ValueError(f"{file.name} has only one of the two factors for {name}. Download it again.")
        features = tuple(getattr(layers.get(name), side, None) for side in ("in_features", "out_features"))
        if features != (down.shape[-1], up.shape[0]):
            raise ValueError(
                f"{file.name} was made for another model: its {name} "
                f"{'does not exist' if name not in layers else 'has another size'} here. Choose a LoRA for this one."
            )
