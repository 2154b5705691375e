"""References to model files: a name to find one by on any host, and the means to tell that it is still the same file.

A stamp changes whenever a file is written, replaced or linked elsewhere, but means something only on its own host.
A fingerprint is of the contents, and tells whether another host has the same file.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict, cast

from blake3 import blake3

RELOAD = (
    'Load it again: in ComfyUI, choose "Unload Models and Execution Cache" in the Edit menu, or POST /free with '
    "free_memory"
)
_SAMPLES = 32
_SAMPLE_BYTES = 64 * 1024
_CHUNK_BYTES = 1 << 24
_MODEL_SUFFIXES = {".safetensors", ".sft", ".json", ".ckpt", ".pth", ".pt", ".bin", ".model"}

Stamps = dict[Path, str]


class FileRef(TypedDict):
    path: str  # on the caller's host
    name: str  # below a models folder, with forward slashes, such as "loras/style.safetensors"
    fingerprints: dict[str, str]  # by path inside a folder; a single file has the key ""
    stamps: dict[str, str]  # likewise, on the caller's host


def file_ref(path: str | os.PathLike[str], name: str | None = None) -> FileRef:
    """Describe a file or a folder as plain data. A changed file gives another reference, so workers reload it."""
    path = Path(path).absolute()
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    name = (name or path.name).replace("\\", "/")
    files = {"": path} if path.is_file() else {file.relative_to(path).as_posix(): file for file in _model_files(path)}
    stamps = {inner: stamp(file) for inner, file in files.items()}
    fingerprints = {inner: _fingerprint(file, stamps[inner], _is_lora(name)) for inner, file in files.items()}
    return {"path": str(path), "name": name, "fingerprints": fingerprints, "stamps": stamps}


def child(ref: FileRef, name: str) -> FileRef:
    """The reference to a file or folder inside the folder `ref`."""

    def inside(by_path: dict[str, str]) -> dict[str, str]:
        return {key[len(name) + 1 :]: value for key, value in by_path.items() if f"{key}/".startswith(f"{name}/")}

    return {
        "path": str(Path(ref["path"], name)),
        "name": f"{ref['name']}/{name}",
        "fingerprints": inside(ref["fingerprints"]),
        "stamps": inside(ref["stamps"]),
    }


def locate(ref: FileRef, roots: Sequence[str] | None) -> tuple[Path, Stamps]:
    """Where this host keeps `ref`, and its files' stamps. `roots` are its models folders, or None beside the caller."""
    if roots is None:
        stamps = stamps_in(ref)
        require_unchanged(stamps)
        return Path(ref["path"]), stamps
    name = PurePosixPath(ref["name"])
    if any(_escapes(text) for text in (ref["name"], *ref["fingerprints"])):
        raise ValueError(f"{name} is not a name inside a models folder.")
    # The model's name with and without the folder of its kind, which hosts need not share.
    places = [Path(root, *name.parts[skip:]) for root in roots for skip in range(min(2, len(name.parts)))]
    path = next((place for place in places if place.exists()), None)
    if path is None:
        raise ValueError(f"{name} is in none of this host's models folders ({', '.join(roots)}). Copy it there.")
    stamps = {path / inner: stamp(path / inner) for inner in ref["fingerprints"]}
    for inner, expected in ref["fingerprints"].items():
        file = path / inner
        if not file.is_file() or _fingerprint(file, stamps[file], _is_lora(ref["name"])) != expected:
            problem = "differs from" if file.is_file() else "is missing here but part of"
            raise ValueError(f"{file} {problem} the main host's {name}. Copy it again.")
    return path, stamps


def stamp(path: Path) -> str:
    """Empty for a file that is gone. The inode's own time also shows a write after which the file's time was reset."""
    try:
        stat = path.stat()
    except OSError:
        return ""
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def stamps_in(value: Any) -> Stamps:
    """Of every `FileRef` in `value`, which may be one itself."""
    if isinstance(value, dict) and value.keys() == FileRef.__annotations__.keys():
        ref = cast(FileRef, value)
        return {Path(ref["path"], inner): each for inner, each in ref["stamps"].items()}
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return {path: each for item in items for path, each in stamps_in(item).items()}


def first_changed(stamps: Mapping[Path, str]) -> Path | None:
    return next((path for path, before in stamps.items() if stamp(path) != before), None)


def require_unchanged(stamps: Mapping[Path, str]) -> None:
    if path := first_changed(stamps):
        raise ValueError(f"{path} has {'changed' if path.exists() else 'gone'} since it was loaded. {RELOAD}.")


def _escapes(text: str) -> bool:
    return text.startswith("/") or "\\" in text or ":" in text or ".." in text.split("/")


def _is_lora(name: str) -> bool:
    return name.startswith("loras/")


def _model_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, except those that lead back up."""
    real = folder.resolve()
    for path in () if real in above else sorted(folder.glob("[!.]*")):
        if path.is_dir():
            yield from _model_files(path, above | {real, *real.parents})
        elif path.suffix.lower() in _MODEL_SUFFIXES and path.is_file():
            yield path


@functools.lru_cache(maxsize=1024)
def _fingerprint(path: Path, _stamp: str, is_whole: bool) -> str:
    """Of all bytes, or of the size and 2 MiB spread over the file: reading a 200 GB checkpoint would take minutes."""
    size = path.stat().st_size
    digest = blake3(str(size).encode())
    with path.open("rb") as file:
        while is_whole and (chunk := file.read(_CHUNK_BYTES)):
            digest.update(chunk)
        for sample in range(_SAMPLES):
            file.seek(max(size - _SAMPLE_BYTES, 0) * sample // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest(10)
