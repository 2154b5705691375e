"""ComfyUI's own loader and sampler on a tiny LTX-2.5, outside a server."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import comfy.sd

from ..comfyui.families.ltx.tiny_job import sample as sample
from . import ltx_files


def load(folder: Path, **changes: Any) -> Any:
    path = folder / "tiny-ltx-2.5.safetensors"
    ltx_files.write_transformer(path, "2.5", **changes)
    return comfy.sd.load_diffusion_model(str(path))
