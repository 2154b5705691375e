"""Checkpoints as views of their files, so that all workers on a host share one copy in the page cache."""

from __future__ import annotations

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open


def map_safetensors(path: Path) -> dict[str, torch.Tensor]:
    """Nothing is read until a tensor is used. Writing to one makes a private copy of the pages touched."""
    try:
        with safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} is missing, cut off or damaged ({error}). Download it again.") from None
