"""How the model files, and each model's settings, stood when ComfyUI loaded them.

ComfyUI keeps what it has loaded, whatever then becomes of a file and whatever a node then sets on the model.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import comfy.model_patcher
import folder_paths
from comfy_execution.utils import get_executing_context
from torch import nn

from ...parallel.files import RELOAD, Stamps, first_changed, stamp
from ..shared.likeness import Settings, SettingsWatch, settings_of
from .culprits import Cause, Node, running_prompt

_FOLDERS = ("checkpoints", "diffusion_models", "unet_gguf", "vae")
_stamps: weakref.WeakKeyDictionary[Any, Stamps] = weakref.WeakKeyDictionary()  # by the module inside a patcher
_settings: weakref.WeakKeyDictionary[Any, Settings] = weakref.WeakKeyDictionary()  # by the network or the VAE


def watch_loaders() -> None:
    """Every loader makes a patcher for its model, so that is when the files which its node names are stamped."""
    build = comfy.model_patcher.ModelPatcher.__init__

    @functools.wraps(build)
    def build_and_stamp(patcher: Any, *args: Any, **kwargs: Any) -> None:
        build(patcher, *args, **kwargs)
        if patcher.model not in _stamps and (context := get_executing_context()):
            loader = running_prompt().nodes.get(context.node_id, {"inputs": {}})
            _stamps[patcher.model] = {path: stamp(path) for path in files_named([loader], _FOLDERS)}
            module = getattr(patcher.model, "diffusion_model", patcher.model)
            if isinstance(module, nn.Module) and not hasattr(patcher.model, "splitreel_link"):
                _settings[module] = settings_of(module)

    comfy.model_patcher.ModelPatcher.__init__ = build_and_stamp


def stamps_when_loaded(patcher: Any) -> Stamps:
    return _stamps.get(patcher.model, {})


def watch_settings(module: nn.Module) -> SettingsWatch:
    """For changes since a node loaded it, or from now on if none has."""
    return SettingsWatch(module, _settings.get(module) or settings_of(module))


def changed_files(stamps: Stamps) -> Iterator[Cause]:
    if path := first_changed(stamps):
        yield Cause(f"{path.name}, which has changed since ComfyUI loaded it", fix=RELOAD)


def files_named(nodes: Iterable[Node], folders: Collection[str]) -> Iterator[Path]:
    """Only files that ComfyUI lists in its models folders are tried, never a path from a widget."""
    known = [folder for folder in folders if folder in folder_paths.folder_names_and_paths]
    for value in (value for node in nodes for value in node["inputs"].values() if isinstance(value, str)):
        for folder in known:
            if value in folder_paths.get_filename_list(folder) and (path := folder_paths.get_full_path(folder, value)):
                yield Path(path)
