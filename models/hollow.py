"""Building a module without memory for its weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class HollowLayers(TorchFunctionMode):
    """Inside, layers get their weights on the meta device, while tables that a module computes for itself stay real.

    Unlike accelerate's `init_empty_weights`, this changes nothing for other threads.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))
