"""Make one video on all of your GPUs. This file imports without ComfyUI and without torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import WorkerError, Workers

__all__ = ["WorkerError", "Workers"]
__version__ = "0.3.0"

WEB_DIRECTORY = "./web"


async def comfy_entrypoint() -> Any:
    from .nodes.extension import Splitreel

    return Splitreel()


def __getattr__(name: str) -> Any:
    """The Python API needs torch, so it is imported on first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api

    return getattr(api, name)
