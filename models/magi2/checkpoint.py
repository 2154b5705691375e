"""Reading MAGI-2's weight files, and naming what is wrong with them before anything long begins.

Tensors come back mapped from their files, so checking a 228 GB folder reads only its headers.
"""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...parallel.weights.mapped import map_safetensors
from .config import read_json

Module = TypeVar("Module", bound=nn.Module)

_AGAIN = "Download it again from the MAGI-2 release."
_NAMED = 5


def map_shards(folder: Path) -> dict[str, Tensor]:
    """Every tensor of the shards that the folder's index lists, or of its single `model.safetensors`."""
    index = folder / "model.safetensors.index.json"
    if not index.exists() and (folder / "model.safetensors").exists():
        return map_safetensors(folder / "model.safetensors")
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ValueError(f"{index} has no usable weight_map. {_AGAIN}")
    shards = sorted(set(files.values()))
    if outside := [name for name in shards if Path(name).name != name]:
        raise ValueError(f"{index} lists {_some(outside)}, which is not a file beside it. {_AGAIN}")
    if missing := [name for name in shards if not (folder / name).is_file()]:
        raise ValueError(f"{folder} lacks {len(missing)} of its {len(shards)} shards: {_some(missing)}. {_AGAIN}")
    return {name: tensor for shard in shards for name, tensor in map_safetensors(folder / shard).items()}


def read_pickle(path: Path) -> dict[str, Any]:
    """A `torch.save` file. One that holds anything but tensors and plain data is refused, never run."""
    if not path.is_file():
        raise ValueError(f"{path} is missing. {_AGAIN}")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} is not a file of plain tensors, and opening it could run code. {_AGAIN}") from error
    except (RuntimeError, EOFError, KeyError, IndexError, OSError) as error:
        raise ValueError(f"{path} is damaged or incomplete ({type(error).__name__}: {error}). {_AGAIN}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, not named tensors. {_AGAIN}")
    return content


def check_tensors(source: Path, expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> None:
    """Name the tensors that are missing, extra, misshapen or quantised."""
    common = [name for name in expected if name in found]
    faults = {
        "missing": [name for name in expected if name not in found],
        "extra": [name for name in found if name not in expected],
        "misshapen": [
            f"{name} is {list(found[name].shape)}, not {list(expected[name].shape)}"
            for name in common
            if found[name].shape != expected[name].shape
        ],
        "quantised": [
            f"{name} is {found[name].dtype}"
            for name in common
            if not found[name].is_floating_point() or found[name].element_size() < 2
        ],
    }
    if report := [f"{len(names)} {fault} ({_some(names)})" for fault, names in faults.items() if names]:
        raise ValueError(f"{source} does not hold the tensors that MAGI-2 needs: {'; '.join(report)}. {_AGAIN}")


def assign_weights(module: Module, tensors: Mapping[str, Tensor]) -> Module:
    """Make checked `tensors` the parameters of a module built on the meta device. Nothing is copied."""
    module.requires_grad_(False).load_state_dict(tensors, assign=True)
    return module.eval()


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
