"""The file and the stock loader from which workers get the same MODEL or VAE, whichever node loaded it.

Stock loaders record their call. For any other, the model files that its node names are mapped, and one is taken
if it seems to hold its weights.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...parallel.files import stamps_in
from ...parallel.weights.checkpoint import map_safetensors
from ..shared import gguf_files, loaders
from ..shared.weight_identity import has_bytes_of
from . import gguf_pack
from .causes import NETWORK_PREFIX
from .culprits import Cause, running_prompt, upstream_of
from .loaded_files import changed_files, files_named, stamps_when_loaded

_STOCK_WAY = "Load it from one safetensors file with Load Checkpoint, Load Diffusion Model or Load VAE"
_PREFIXES = ("", "model.diffusion_model.", "diffusion_model.", "model.", "vae.", "first_stage_model.")
# By the launcher's input, then by models folder.
_STOCK_LOADERS = {
    "model": {"diffusion_models": "load_diffusion_model", "checkpoints": "load_diffusion_model"},
    "vae": {"vae": "load_vae_patcher", "checkpoints": "load_checkpoint_vae_patcher"},
}


@dataclass(frozen=True)
class Source:
    origin: loaders.Origin
    call: loaders.LoaderCall | None  # None for a GGUF file

    def changed_files(self, patcher: ModelPatcher) -> list[Cause]:
        """Weights may be views of such a file, which are not safe to read."""
        return list(changed_files(stamps_in(self.origin) | stamps_when_loaded(patcher)))


def find_source(
    patcher: ModelPatcher, module: nn.Module, dtype: torch.dtype, input_name: str, launcher_id: str | None
) -> Source | Cause:
    """`module` is the network or the VAE inside `patcher`, which went into the launcher's `input_name`."""
    if changed := next(changed_files(stamps_when_loaded(patcher)), None):
        return changed
    if recorded := loaders.recorded_call(patcher):
        try:
            return Source(loaders.describe(recorded, dtype), recorded)
        except (ValueError, OSError) as error:
            return Cause(f"this {input_name} from its file ({error})", fix="Load it again", loader_of=input_name)
    for call in _likely_calls(patcher, input_name, launcher_id):
        with contextlib.suppress(ValueError, OSError):  # it is no safetensors file
            if _holds(map_safetensors(Path(call[1][0])), patcher, module):
                return Source(loaders.describe(call, dtype), call)
    return Cause(f"a {input_name} that no stock loader gives", fix=_STOCK_WAY, loader_of=input_name)


def find_gguf_source(patcher: ModelPatcher, network: nn.Module, launcher_id: str | None) -> Source | Cause:
    """For a network whose layers are ComfyUI-GGUF's."""
    if changed := next(changed_files(stamps_when_loaded(patcher)), None):
        return changed
    for path in files_named(upstream_of(launcher_id, "model"), ["unet_gguf"]):
        if _holds({name: tensor.data for name, tensor in gguf_files.map_file(path).items()}, patcher, network):
            return Source(gguf_pack.describe(path, patcher.model), None)
    return Cause("a model that no single GGUF file holds", fix="Load it with Unet Loader (GGUF)", loader_of="model")


def _holds(stored: Mapping[str, torch.Tensor], patcher: ModelPatcher, module: nn.Module) -> bool:
    """Whether a file seems to be the module's. The comparison with the workers' copy has the last word."""
    originals = {key.removeprefix(NETWORK_PREFIX): kept.weight for key, kept in patcher.backup.items()}
    weights = dict(module.named_parameters()) | originals
    prefix = max(_PREFIXES, key=lambda prefix: sum(prefix + name in stored for name in weights))
    return all(
        prefix + name in stored and has_bytes_of(weight, stored[prefix + name], at_a_glance=True)
        for name, weight in weights.items()
    )


def model_files_in_prompt() -> Iterator[Path]:
    files = files_named(running_prompt().nodes.values(), _STOCK_LOADERS["model"])
    return filter(_is_safetensors, files)


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() in (".safetensors", ".sft")


def _likely_calls(patcher: ModelPatcher, input_name: str, launcher_id: str | None) -> Iterator[loaders.LoaderCall]:
    fast_fp8 = input_name == "model" and patcher.model.model_config.optimizations.get("fp8")
    options = [{"fp8_optimizations": True} if fast_fp8 else {}] if input_name == "model" else []
    for folder, loader in _STOCK_LOADERS[input_name].items():
        for path in files_named(upstream_of(launcher_id, input_name), [folder]):
            yield getattr(comfy.sd, loader), (str(path), *options)
