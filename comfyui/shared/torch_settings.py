"""The switches of torch that cross with each call."""

from __future__ import annotations

import torch

_MATMUL_SETTINGS = ("allow_fp16_accumulation",)


def torch_settings() -> dict[str, bool]:
    """Switches that change the numbers of a product, and that nodes such as KJNodes' Model Patch Torch Settings set."""
    return {name: getattr(torch.backends.cuda.matmul, name) for name in _MATMUL_SETTINGS}


def apply_settings(settings: dict[str, bool]) -> None:
    for name in _MATMUL_SETTINGS:
        if getattr(torch.backends.cuda.matmul, name) != settings[name]:
            setattr(torch.backends.cuda.matmul, name, settings[name])
