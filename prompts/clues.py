"""What can be learnt beyond the prompt itself: from the model files, from ComfyUI's node classes and from the user."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PureWindowsPath

from .signs import OTHER, Signs, families

_FOLDERS = {"model": ("diffusion_models", "unet", "checkpoints"), "vae": ("vae", "checkpoints")}
_MOST_HEADER_BYTES = 16 << 20
_GGUF_HEADER_BYTES = 2 << 20  # its length is not stored, and a video model's takes about a tenth of this


@dataclass(frozen=True)
class Clues:
    folders: Callable[[str], Iterable[Path]] = lambda name: ()  # by their name in ComfyUI's models folder
    output_type: Callable[[str, int], str | None] = lambda class_type, slot: None
    loaders: Collection[str] = ()  # ids of nodes that load a supported model, whatever the signs say

    def family_in_files(self, names: Iterable[str], kind: str) -> Signs | None:
        """By the tensors' names, for a "model" or a "vae". None if no such file is at hand."""
        found = []
        for name in names:
            relative = PureWindowsPath(name)  # it reads both kinds of slash
            if relative.anchor or ".." in relative.parts:  # the prompt may be a stranger's
                continue
            roots = [root for folder in _FOLDERS[kind] for root in self.folders(folder)]
            found += [family for root in roots if (family := _family_in(root.joinpath(*relative.parts), kind))]
        return min(found, key=lambda family: family is OTHER, default=None)


def _family_in(path: Path, kind: str) -> Signs | None:
    try:
        return _read_family(path, path.stat().st_mtime_ns, kind) if path.is_file() else None
    except (OSError, ValueError):
        return None


@lru_cache(maxsize=1024)
def _read_family(path: Path, _changed_at: int, kind: str) -> Signs | None:
    """Safetensors and GGUF both start with their tensors' names, as plain text."""
    with path.open("rb") as file:
        start = file.read(9)
        size = int.from_bytes(start[:8], "little")
        if start.startswith(b"GGUF"):
            size = _GGUF_HEADER_BYTES
        elif start[8:] != b"{" or size > _MOST_HEADER_BYTES:
            return None
        header = file.read(size)
    for family in families():
        for keys in family.model_keys if kind == "model" else family.vae_keys:
            if all(key.encode() in header for key in keys):
                return family
    return OTHER
