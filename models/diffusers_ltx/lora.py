"""LoRA files on diffusers' LTX modules. diffusers and PEFT apply them; this makes sure that no part is left out."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft.utils.other import get_pattern_key

from ...parallel.files import FileRef
from ...parallel.weights.checkpoint import map_safetensors, read_header
from ...workers.worker.context import WorkerContext
from .lora_names import layers_in, parts_changed_by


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
    for name in sorted(files.keys() - present):
        _load(module, part, files[name], name)
    if strengths:
        module.set_adapters(list(strengths), list(strengths.values()))
    module.eval().requires_grad_(False)


def _load(module: Any, part: str, file: Path, adapter: str) -> None:
    stored, config = map_safetensors(file), _peft_config(file, part)
    paths = {path.replace(".", "_"): path for path, _ in module.named_modules()}
    factors: dict[str, torch.Tensor] = {}
    alphas: dict[str, float] = {}
    for key, layer in layers_in(file).items():
        if layer.part != part:
            continue
        down, up, path = stored[layer.tensors["down"]], stored[layer.tensors["up"]], paths.get(key)
        if path is None or not _fits(module.get_submodule(path), down, up):
            raise ValueError(
                f"{file.name} was made for another model: its {layer.name} "
                f"{'does not exist' if path is None else 'has another size'} here. Choose a LoRA for this one."
            )
        factors |= {f"{path}.lora_A.weight": _widened(down), f"{path}.lora_B.weight": _widened(up)}
        alpha = layer.tensors.get("alpha")
        alphas[path] = stored[alpha].float().item() if alpha else _alpha_in(config, path, len(down))
    module.load_lora_adapter(factors, prefix=None, adapter_name=adapter, low_cpu_mem_usage=True)
    for path, value in alphas.items():  # diffusers would guess one alpha for all layers, whatever their ranks
        module.get_submodule(path).lora_alpha[adapter] = value


def _fits(layer: Any, down: torch.Tensor, up: torch.Tensor) -> bool:
    inputs, outputs = (getattr(layer, side, None) for side in ("in_features", "out_features"))
    return down.ndim == 2 and down.shape[1] == inputs and up.shape == (outputs, len(down))


def _widened(factor: torch.Tensor) -> torch.Tensor:
    """torch cannot compute in fp8, of which bfloat16 holds every value."""
    return factor.bfloat16() if factor.element_size() == 1 else factor


def _peft_config(file: Path, part: str) -> dict[str, Any]:
    """The settings that diffusers' trainers save with a LoRA."""
    try:
        config = json.loads((read_header(file).metadata or {}).get("lora_adapter_metadata", "{}"))
        return {name.removeprefix(f"{part}."): value for name, value in config.items()}
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{file.name} has damaged lora_adapter_metadata ({error}). Download it again.") from None


def _alpha_in(config: dict[str, Any], path: str, rank: int) -> float:
    """PEFT scales a layer's update by alpha / rank."""
    by_pattern = config.get("alpha_pattern") or {}
    alpha = by_pattern.get(get_pattern_key(list(by_pattern), path), config.get("lora_alpha", rank))
    return float(alpha * math.sqrt(rank) if config.get("use_rslora") else alpha)
