"""Two facts about a Windows machine that only NVIDIA's driver knows: its cards, and how full each one is.

The driver ships nvml.dll. Where there is none, as with AMD's, these return None.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

_SUCCESS = 0


class _Memory(ctypes.Structure):
    _fields_ = (("total", ctypes.c_ulonglong), ("free", ctypes.c_ulonglong), ("used", ctypes.c_ulonglong))


def num_gpus() -> int | None:
    """The machine's cards, including those that CUDA_VISIBLE_DEVICES hides."""
    library, count = _library(), ctypes.c_uint()
    if library is None or library.nvmlDeviceGetCount_v2(ctypes.pointer(count)) != _SUCCESS:
        return None
    return count.value


def free_bytes(uuid: str) -> int | None:
    """What no process holds of the card that torch knows by `uuid`."""
    library, card, memory = _library(), ctypes.c_void_p(), _Memory()
    if library is None or library.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), ctypes.pointer(card)) != _SUCCESS:
        return None
    if library.nvmlDeviceGetMemoryInfo(card, ctypes.pointer(memory)) != _SUCCESS:
        return None
    return int(memory.free)


@functools.cache
def _library() -> Any:
    try:
        library = ctypes.CDLL("nvml.dll")
    except OSError:
        return None
    return library if library.nvmlInit_v2() == _SUCCESS else None
