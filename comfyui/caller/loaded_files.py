"""How the model files stood when ComfyUI loaded them. ComfyUI keeps what it has loaded, whatever becomes of a file."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import folder_paths
from comfy.model_patcher import ModelPatcher
from comfy_execution.utils import get_executing_context
from torch import nn

from ...parallel.files import RELOAD, Stamps, first_changed, stamp
from .culprits import Cause, Node, running_prompt
from .provenance import Provenance

_FOLDERS = ("checkpoints", "diffusion_models", "unet_gguf", "vae", "text_encoders")
_loads: weakref.WeakKeyDictionary[nn.Module, tuple[Stamps, Provenance]] = weakref.WeakKeyDictionary()


def watch_loaders() -> None:
    """Every loader makes a patcher for its model, so that is when the files which its node names are stamped."""
    build = ModelPatcher.__init__

    @functools.wraps(build)
    def build_and_stamp(patcher: ModelPatcher, *args: object, **kwargs: object) -> None:
        build(patcher, *args, **kwargs)
        with contextlib.suppress(Exception):  # this runs in graphs that have no launcher
            if patcher.model not in _loads and (context := get_executing_context()):
                loader = running_prompt().nodes.get(context.node_id, {"inputs": {}})
                stamps = {path: stamp(path) for path in files_named([loader], _FOLDERS)}
                _loads[patcher.model] = stamps, Provenance(loader)

    ModelPatcher.__init__ = build_and_stamp


def stamps_when_loaded(patcher: ModelPatcher) -> Stamps:
    return _loads[patcher.model][0] if patcher.model in _loads else {}


def has_known_provenance(patcher: ModelPatcher, kind: str) -> bool:
    """As `Provenance.is_known`. Outside a prompt there are no nodes."""
    return _loads[patcher.model][1].is_known(kind) if patcher.model in _loads else not running_prompt().nodes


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
