"""Make one video on all of your GPUs. This file imports without ComfyUI and without torch."""

from __future__ import annotations

from typing import Any

__version__ = "0.1.0"

WEB_DIRECTORY = "./web"


async def comfy_entrypoint() -> Any:
    from .nodes.extension import Splitreel

    return Splitreel()
