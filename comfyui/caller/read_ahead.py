"""Reading the next sampler's model from the disk while this one samples, as where two experts take turns."""

from __future__ import annotations

import contextlib
import threading
from pathlib import Path

import psutil

from ...prompts.flow import Flow
from .culprits import running_prompt
from .loaded_files import files_named

_FOLDERS = ("diffusion_models", "unet_gguf", "checkpoints")
_CHUNK_BYTES = 1 << 24
_SPARE_BYTES = 2 << 30
_reading = threading.Lock()


def read_later_models(launcher_id: str | None, present: Path) -> None:
    """Into the page cache, from which workers map them, as far as that leaves the `present` model there."""
    with contextlib.suppress(ValueError, OSError):
        files = [file for file in later_files(launcher_id) if file != present]
        room = psutil.virtual_memory().available - present.stat().st_size - _SPARE_BYTES
        if files and _reading.acquire(blocking=False):
            threading.Thread(target=_read, args=(files, room), name="splitreel-read-ahead", daemon=True).start()


def later_files(launcher_id: str | None) -> list[Path]:
    """Of the launched models that sample what this launcher's model has made."""
    flow = Flow(running_prompt().nodes)
    later = flow.downstream(each for each, links in flow.links.items() if (launcher_id, 0) in links.values())
    origins = [origin for sampler in flow.samplers if sampler in later for origin in flow.origins["model"][sampler]]
    loaders = [flow.prompt[origin.output[0]] for origin in origins if origin.launcher not in (None, launcher_id)]
    return list(dict.fromkeys(files_named(loaders, _FOLDERS)))


def _read(files: list[Path], room: int) -> None:
    buffer = bytearray(_CHUNK_BYTES)
    try:
        for path in files:
            with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
                while room > 0 and (count := file.readinto(buffer)):
                    room -= count
    finally:
        _reading.release()
