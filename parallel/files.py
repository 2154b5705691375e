"""References to model files that hold on any host: a name to find the file by, and a fingerprint to trust it by."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import TypedDict

_SAMPLES = 32
_SAMPLE_BYTES = 64 * 1024
_MODEL_SUFFIXES = {".safetensors", ".sft", ".json", ".ckpt", ".pth", ".pt", ".bin"}


class FileRef(TypedDict):
    path: str  # on the caller's host
    name: str  # below a models folder, with forward slashes, such as "loras/style.safetensors"
    fingerprints: dict[str, str]  # by path inside a folder; a single file has the key ""


def file_ref(path: str | os.PathLike[str], name: str | None = None) -> FileRef:
    """Describe a file or a folder as plain data. A changed file gives another reference, so workers reload it."""
    path = Path(path).absolute()
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    files = [path] if path.is_file() else sorted(p for p in path.rglob("*") if _is_model_file(p, path))
    fingerprints = {"" if file == path else file.relative_to(path).as_posix(): _fingerprint(file) for file in files}
    return {"path": str(path), "name": (name or path.name).replace("\\", "/"), "fingerprints": fingerprints}


def child(ref: FileRef, name: str) -> FileRef:
    """The reference to a file or folder inside the folder `ref`."""
    inside = {
        key[len(name) + 1 :]: value for key, value in ref["fingerprints"].items() if f"{key}/".startswith(f"{name}/")
    }
    return {"path": str(Path(ref["path"], name)), "name": f"{ref['name']}/{name}", "fingerprints": inside}


def locate(ref: FileRef, roots: Sequence[str] | None) -> Path:
    """Where this host keeps `ref`. `roots` are its models folders, or None on the caller's own host."""
    if roots is None:
        return Path(ref["path"])
    name = PurePosixPath(ref["name"])
    if any(_escapes(text) for text in (ref["name"], *ref["fingerprints"])):
        raise ValueError(f"{name} is not a name inside a models folder.")
    # The model's name with and without the folder of its kind, which hosts need not share.
    places = [Path(root, *name.parts[skip:]) for root in roots for skip in range(min(2, len(name.parts)))]
    path = next((place for place in places if place.exists()), None)
    if path is None:
        raise ValueError(f"{name} is in none of this host's models folders ({', '.join(roots)}). Copy it there.")
    for inner, expected in ref["fingerprints"].items():
        file = path / inner
        if not file.is_file() or _fingerprint(file) != expected:
            problem = "differs from" if file.is_file() else "is missing here but part of"
            raise ValueError(f"{file} {problem} the main host's {name}. Copy it again.")
    return path


def _escapes(text: str) -> bool:
    return text.startswith("/") or "\\" in text or ":" in text or ".." in text.split("/")


def _is_model_file(path: Path, root: Path) -> bool:
    hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
    return path.suffix in _MODEL_SUFFIXES and not hidden and path.is_file()


def _fingerprint(path: Path) -> str:
    stat = path.stat()
    return _sampled_hash(path, stat.st_size, stat.st_mtime_ns)


@functools.lru_cache(maxsize=1024)
def _sampled_hash(path: Path, size: int, _modified: int) -> str:
    """Hash the size and 2 MiB spread over the file: reading all of a 200 GB checkpoint would take minutes."""
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for sample in range(_SAMPLES):
            file.seek(max(size - _SAMPLE_BYTES, 0) * sample // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:20]
