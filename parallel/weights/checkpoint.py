"""Reading checkpoints: their configs and shards, and their tensors as views of read-only mappings.

All workers on a host then share one copy in the page cache, and a file may be larger than RAM. The readers of
safetensors and torch map copy-on-write instead, which Linux refuses beyond RAM plus swap and Windows charges to the
commit limit in every process. Writing to one of these tensors crashes the process, so always copy first.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import pickle
import warnings
import weakref
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from ..memory import gigabytes, is_out_of_memory

Module = TypeVar("Module", bound=torch.nn.Module)

DOWNLOAD_AGAIN = "Download it again."
SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LFS_POINTER = b"version https://git-lfs"
_NAMES_SHOWN = 5

# A mapping lives as long as any view of it. The key tells a replaced file from the one that was mapped.
_mappings: weakref.WeakValueDictionary[tuple[int, ...], mmap.mmap] = weakref.WeakValueDictionary()


class StoredTensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int  # in bytes, from the start of the file


@dataclass(frozen=True)
class Header:
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str] | None


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object from a checkpoint's folder, or a ValueError that names the file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ValueError(f"{path} is missing. {DOWNLOAD_AGAIN}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). {DOWNLOAD_AGAIN}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object. {DOWNLOAD_AGAIN}")
    return content


def shard_files(folder: Path, stem: str) -> list[Path]:
    """The safetensors files that the index of `stem` lists or, where there is no index, the single file."""
    index = folder / f"{stem}.safetensors.index.json"
    if not index.is_file():
        return [folder / f"{stem}.safetensors"]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ValueError(f"{index} has no usable weight_map. {DOWNLOAD_AGAIN}")
    names = sorted(set(weight_map.values()))
    if outside := [name for name in names if Path(name).name != name]:
        raise ValueError(f"{index} lists {_some(outside)}, which is not a file beside it. {DOWNLOAD_AGAIN}")
    return [folder / name for name in names]


def map_shards(folder: Path, stem: str) -> dict[str, torch.Tensor]:
    """Every tensor of `shard_files`."""
    return {name: tensor for file in existing_shards(folder, stem) for name, tensor in map_safetensors(file).items()}


def existing_shards(folder: Path, stem: str) -> list[Path]:
    """`shard_files`, checked to be there."""
    files = shard_files(folder, stem)
    if missing := [file for file in files if not file.is_file()]:
        more = f", with {len(missing) - 1} more of its {len(files)} shards" if len(missing) > 1 else ""
        has_no_index = missing[0].stem == stem
        index = f", and so is {stem}.safetensors.index.json" if has_no_index else ""
        raise ValueError(f"{missing[0]} is missing{more}{index}. {DOWNLOAD_AGAIN}")
    return files


def read_header(path: Path) -> Header:
    """What a safetensors file holds, checked against the file's length."""
    if not path.is_file():
        raise ValueError(f"{path} is missing. {DOWNLOAD_AGAIN}")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is only a pointer. Run `git lfs pull` in the cloned folder.")
        file.seek(0)
        header_bytes, file_bytes = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        try:
            if header_bytes > min(file_bytes - 8, _MAX_HEADER_BYTES):
                raise ValueError("it does not start with a whole safetensors header")
            entries = json.loads(file.read(header_bytes))
            metadata = entries.pop("__metadata__", None)
            if not all(isinstance(text, str) for text in (metadata or {}).values()):
                raise ValueError("its metadata is not text")
            tensors = {name: _stored(name, entry, 8 + header_bytes, file_bytes) for name, entry in entries.items()}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is cut off or damaged ({error}). {DOWNLOAD_AGAIN}") from None
    return Header(tensors, metadata or None)


def map_safetensors(path: Path) -> dict[str, torch.Tensor]:
    """The file's tensors, sorted by name. Nothing is read until one is used."""
    header, mapping = read_header(path), _map(path)
    views = {}
    for name, (dtype, shape, offset) in sorted(header.tensors.items()):
        views[name] = _view(mapping, offset, dtype, math.prod(shape)).view(shape)
    return views


def map_pickle(path: Path) -> dict[str, Any]:
    """A `torch.save` file. One that holds anything but tensors and plain data is refused, never run."""
    if not path.is_file():
        raise ValueError(f"{path} is missing. {DOWNLOAD_AGAIN}")
    mappable = zipfile.is_zipfile(path)  # the format before torch 1.6 has to be read
    try:
        with FakeTensorMode() if mappable else nullcontext():  # which reads no values, and notes where they lie
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        problem = "is not a file of plain tensors, and opening it could run code"
        raise ValueError(f"{path} {problem}. {DOWNLOAD_AGAIN}") from error
    except (RuntimeError, EOFError, KeyError, IndexError, OSError) as error:
        if is_out_of_memory(error):
            raise
        problem = f"is damaged or incomplete ({type(error).__name__}: {error})"
        raise ValueError(f"{path} {problem}. {DOWNLOAD_AGAIN}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, not named tensors. {DOWNLOAD_AGAIN}")
    if not mappable:
        return content
    mapping = _map(path)

    def in_file(hollow: torch.Tensor) -> torch.Tensor:
        storage: Any = hollow.untyped_storage()
        last = sum((size - 1) * stride for size, stride in zip(hollow.shape, hollow.stride(), strict=True))
        count = int(hollow.storage_offset()) + last + 1 if hollow.numel() else 0  # torch 2.9 overstates the storage
        values = _view(mapping, storage._checkpoint_offset, hollow.dtype, count)
        return values.as_strided(hollow.shape, hollow.stride(), hollow.storage_offset())

    return tree_map_only(torch.Tensor, in_file, content)


def assign_weights(module: Module, tensors: Mapping[str, torch.Tensor], source: Path) -> Module:
    """Make `tensors` the weights of a module that was built on the meta device. Nothing is copied.

    Tensors that the module has no place for are left out.
    """
    expected = module.state_dict()
    check_tensors(source, expected, tensors)
    module.requires_grad_(False).load_state_dict({name: tensors[name] for name in expected}, assign=True)
    return module.eval()


def check_tensors(source: Path, expected: Mapping[str, torch.Tensor], found: Mapping[str, torch.Tensor]) -> None:
    """Refuse a checkpoint in which an `expected` tensor is missing, misshapen or quantised."""
    faults: dict[str, list[str]] = {"missing": [], "misshapen": [], "quantised": []}
    for name, wanted in expected.items():
        tensor = found.get(name)
        if tensor is None:
            faults["missing"].append(name)
        elif tensor.shape != wanted.shape:
            faults["misshapen"].append(f"{name} is {list(tensor.shape)}, not {list(wanted.shape)}")
        elif wanted.is_floating_point() and (not tensor.is_floating_point() or tensor.element_size() < 2):
            faults["quantised"].append(f"{name} is {tensor.dtype}")
    if report := [f"{len(names)} {fault} ({_some(names)})" for fault, names in faults.items() if names]:
        raise ValueError(
            f"{source} does not hold the tensors that its model needs: {'; '.join(report)}. {DOWNLOAD_AGAIN}"
        )


def _stored(name: str, entry: dict[str, Any], data_start: int, file_bytes: int) -> StoredTensor:
    dtype, shape = SAFETENSORS_DTYPES[entry["dtype"]], tuple(entry["shape"])
    start, stop = entry["data_offsets"]
    is_sound = all(type(number) is int and 0 <= number < 2**48 for number in (start, stop, *shape))
    is_sound = is_sound and len(shape) <= 16 and math.prod(filter(None, shape)) < 2**48
    if not is_sound or stop - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the size of {name} does not match its shape")
    if data_start + stop > file_bytes:
        raise ValueError(f"{name} lies past the file's end")
    return StoredTensor(dtype, shape, data_start + start)


def mapped_files() -> list[tuple[int, int, int]]:
    """The address, the size and the inode of each read-only mapping that has been made here."""
    mappings = list(_mappings.items())
    return [(_view(mapping, 0, torch.uint8, 1).data_ptr(), len(mapping), key[1]) for key, mapping in mappings]


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        key = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns)
        mapping = _mappings.get(key)
        if mapping is None:
            try:
                mapping = _mappings[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                if is_out_of_memory(error):
                    raise MemoryError(f"no address space is left to map {path} ({gigabytes(stat.st_size)})") from error
                raise
    return mapping


def _view(mapping: mmap.mmap, offset: int, dtype: torch.dtype, count: int) -> torch.Tensor:
    if count == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(mapping, dtype=dtype, count=count, offset=offset)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
