"""The file and the stock loader from which workers get the same MODEL or VAE, whichever node loaded it.

Stock loaders record their call. For any other, the model files that its node names are loaded the stock way, mapped,
and one is taken if it gives the same layers, settings and weights.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.sd
import torch
from torch import nn

from ...models.guard import Change
from ...parallel.files import RELOAD, stamps_in
from ...parallel.weights.checkpoint import map_safetensors
from ..shared import gguf_files, loaders
from ..shared.likeness import SettingsWatch, WeightSamples, first_other_setting
from . import gguf_pack
from .causes import NETWORK_PREFIX, lasting
from .culprits import Cause, running_prompt, upstream_of
from .loaded_files import changed_files, files_named, stamps_when_loaded, watch_settings

logger = logging.getLogger("splitreel")

_STOCK_WAY = "Load it from one safetensors file with Load Checkpoint, Load Diffusion Model or Load VAE"
# By the launcher's input, then by models folder.
_STOCK_LOADERS = {
    "model": {"diffusion_models": "load_diffusion_model", "checkpoints": "load_diffusion_model"},
    "vae": {"vae": "load_vae_patcher", "checkpoints": "load_checkpoint_vae_patcher"},
}


@dataclass(frozen=True)
class Source:
    origin: loaders.Origin
    call: loaders.LoaderCall | None  # None for a GGUF file
    samples: WeightSamples
    settings: SettingsWatch
    prefix: str  # of the module's weights in the patcher

    def changed_weights(self, patcher: Any, module: nn.Module) -> Iterator[Cause]:
        if changed := list(changed_files(stamps_in(self.origin) | stamps_when_loaded(patcher))):
            yield from changed
            return  # its weights may be views of that file, which are not safe to read
        originals = {key.removeprefix(self.prefix): kept.weight for key, kept in patcher.backup.items()}
        if name := self.samples.first_changed(module, originals):
            what = f"the weight {name}, which differs from the one in {self.origin['file']['name']}"
            yield Cause(what, fix="Remove the node that edits it, or, if the file has changed, load it again")

    def changed_settings(self, patcher: Any, within: str = "") -> Iterator[Cause]:
        """Those whose paths start with `within`."""
        paths = (path for path in self.settings.changed() if path.startswith(within))
        changes = (Change(f"the setting {path}", self.prefix + path, None) for path in paths)
        for change in lasting(changes, patcher.object_patches_backup):
            yield Cause(f"{change.what}, which a node has changed", fix=f"Remove that node. {RELOAD}")


def find_source(
    patcher: Any, module: Any, dtype: torch.dtype, input_name: str, launcher_id: str | None
) -> Source | Cause:
    """`module` is the network or the VAE inside `patcher`, which went into the launcher's `input_name`."""
    prefix = NETWORK_PREFIX if input_name == "model" else ""
    if changed := next(changed_files(stamps_when_loaded(patcher)), None):
        return changed
    settings = watch_settings(module)

    def source_of(call: loaders.LoaderCall) -> Source:
        path = Path(call[1][0])
        stored = map_safetensors(path) if _is_safetensors(path) else {}
        return Source(loaders.describe(call, dtype), call, WeightSamples(stored, module), settings, prefix)

    if recorded := loaders.recorded_call(patcher):
        try:
            return source_of(recorded)
        except (ValueError, OSError) as error:
            return Cause(f"this {input_name} from its file ({error})", fix="Load it again", loader_of=input_name)
    for call in _likely_calls(patcher, input_name, launcher_id):
        try:
            source = source_of(call)
            if source.samples.lacking or any(source.changed_weights(patcher, module)):
                continue
            if (setting := first_other_setting(module, _load_mapped(call, input_name, dtype))) is None:
                return source
            return Cause(f"this {input_name}'s own {setting}", fix=_STOCK_WAY, loader_of=input_name)
        except Exception as error:  # ComfyUI's loaders raise all kinds for a file of another model
            logger.debug("Splitreel: %s is not the source of the %s: %r", call[1][0], input_name, error)
    return Cause(f"a {input_name} that no stock loader gives", fix=_STOCK_WAY, loader_of=input_name)


def find_gguf_source(patcher: Any, network: Any, launcher_id: str | None) -> Source | Cause:
    """For a network whose layers are ComfyUI-GGUF's."""
    if changed := next(changed_files(stamps_when_loaded(patcher)), None):
        return changed
    settings = watch_settings(network)
    for path in files_named(upstream_of(launcher_id, "model"), ["unet_gguf"]):
        stored = {name: tensor.data for name, tensor in gguf_files.map_file(path).items()}
        samples = WeightSamples(stored, network)
        source = Source(gguf_pack.describe(path, patcher.model), None, samples, settings, NETWORK_PREFIX)
        if not source.samples.lacking and not any(source.changed_weights(patcher, network)):
            return source
    return Cause("a model that no single GGUF file holds", fix="Load it with Unet Loader (GGUF)", loader_of="model")


def model_files_in_prompt() -> Iterator[Path]:
    files = files_named(running_prompt().nodes.values(), _STOCK_LOADERS["model"])
    return filter(_is_safetensors, files)


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() in (".safetensors", ".sft")


def _likely_calls(patcher: Any, input_name: str, launcher_id: str | None) -> Iterator[loaders.LoaderCall]:
    fast_fp8 = input_name == "model" and patcher.model.model_config.optimizations.get("fp8")
    options = [{"fp8_optimizations": True} if fast_fp8 else {}] if input_name == "model" else []
    for folder, loader in _STOCK_LOADERS[input_name].items():
        for path in files_named(upstream_of(launcher_id, input_name), [folder]):
            yield getattr(comfy.sd, loader), (str(path), *options)


def _load_mapped(call: loaders.LoaderCall, input_name: str, dtype: torch.dtype) -> Any:
    loader, (path, *options) = call[:2]
    if input_name == "vae":
        with loaders.mapping_vae(dtype):
            return loader(path, disable_dynamic=True).model
    with loaders.mapping_model():
        return loader(path, options[0] | {"dtype": dtype}, disable_dynamic=True).model.diffusion_model
